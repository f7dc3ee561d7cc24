"""Errors that are the user's to fix, shown as one sentence without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The message names the cause and, where there is one, the fix."""


def suggest(wrong: str, valid: Iterable[str], likeness: float = 0.6) -> str:
    """A clause naming the valid name nearest to `wrong`; empty when none is near."""
    spellings = {name.lower(): name for name in valid}
    nearest = get_close_matches(wrong.lower(), spellings, n=1, cutoff=likeness)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
