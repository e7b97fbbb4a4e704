"""Runs one seed in a worker process, which cannot import a function from `__main__.py`."""

import traceback

from .seeds import run_seed
from .trial import GuaranteeViolation


def try_seed(seed):
    """Return `(request_count, None)` if the seed passes, or else `(0, error_text)`."""
    try:
        return len(run_seed(seed)), None
    except GuaranteeViolation as violation:
        return 0, str(violation)
    except Exception:
        return 0, f"seed {seed}: {traceback.format_exc(limit=-3)}"
