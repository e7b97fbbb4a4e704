"""Reports of the settings that do not apply as they are written."""

from typing import Literal

from attrs import frozen


@frozen
class SettingsNotice:
    """An entry of Claude Code's settings that a policy skips, or applies differently.

    Attributes:
        file: The path of the settings file.
        key: The entry's location in the file, such as `allow[3]` or `hooks`.
        entry: The entry as it is written, or "" if the notice is about a whole setting.
        effect: `skipped` if it has no effect, or `changed` if its effect differs from that in Claude Code. A deny or
            ask rule is never skipped.
        reason: The cause, and what to write instead.
    """

    file: str
    key: str
    entry: str
    effect: Literal["skipped", "changed"]
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.key}: {self.entry}{' ' if self.entry else ''}is {self.effect}. {self.reason}"


class InapplicableEntryError(Exception):
    """An entry cannot apply. An allow entry is then skipped, and a deny or ask entry is an error."""
