"""Reads the text of a policy or settings file."""

from pathlib import Path

from .errors import PolicyError

MAX_FILE_BYTES = 1024 * 1024
MAX_FILE_COUNT = 256


def read_text(path: Path) -> str:
    if "\0" in str(path):
        raise PolicyError("a file name has a NUL character. Remove it.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PolicyError(f"{path}: the file has more than {MAX_FILE_BYTES:,} bytes. Split it with `extends`.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise PolicyError(f"{path}: the file is not valid UTF-8. Save it as UTF-8.") from None
