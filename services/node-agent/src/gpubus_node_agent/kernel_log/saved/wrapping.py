"""Joins a message that a terminal, an editor or a mail program broke into lines."""

import re
from itertools import islice, product

from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.kernel_log.saved.messages import is_whole, parse

MAX_WRAPPED_LINES = 12
_NARROWEST_WRAP = 30
_TERMINAL_WIDTH = 80
_MAX_GUESSES = 32  # at where a break took a space away
_QUOTE_MARKS = re.compile(r"(?:[ \t]*>)+ ?")
_PROMPT_OR_FENCE = re.compile(r"[$#] |```|\[?[\w.-]+@[\w.-]+|-- |lines \d")


def unquoted(line: str, first: str) -> str:
    """Without the marks that a reply puts before every line, if the first has them too."""
    marks = _QUOTE_MARKS.match(first) and _QUOTE_MARKS.match(line)
    return line[marks.end() :] if marks else line


def wrapped_lines(first: str, following: list[str], nearby: list[str]) -> int:
    """How many of the following lines continue the first, going by their lengths alone."""
    width = max(len(line.rstrip()) for line in (first, *nearby))
    for count, (previous, line) in enumerate(zip([first, *following], following, strict=False)):
        rest = unquoted(line, first).lstrip()
        # Had its first word fitted on the line before, it would be there.
        needed = len(previous) + 1 + len(rest.partition(" ")[0])
        if needed <= max(width, _NARROWEST_WRAP) or _PROMPT_OR_FENCE.match(rest):
            return count
    return len(following)


def breaks_words(first: str, nearby: list[str]) -> bool:
    """A terminal breaks at one column, even inside a word, so that many lines end there."""
    endings = {line[-10:] for line in (first, *nearby) if len(line) == len(first)}
    return len(first) == _TERMINAL_WIDTH or len(endings) > 1


def join(
    message: str, parts: list[str], likely: int, inside_words: bool
) -> tuple[str, Entry | None, int]:
    """The whole message, its entry, and how many of the following lines it took.

    Tries the `likely` number of lines first, then the fewest that make the message whole.
    """
    gaps = ("", " ") if inside_words else (" ", "")
    for count in dict.fromkeys((likely, *range(len(parts) + 1))):
        guesses = sorted(islice(product(gaps, repeat=count), _MAX_GUESSES), key=_mixed)
        for guess in guesses:
            joined = _joined(message, parts, guess)
            if is_whole(entry := parse(joined)):
                return joined, entry, count
    joined = _joined(message, parts, (gaps[0],) * likely)
    entry = parse(joined)
    # Any words make an SXid, so a wrong join would pass for a harmless one.
    if entry and entry.kind == "sxid":
        return message, parse(message), 0
    return joined, entry, likely


def _mixed(guess: tuple[str, ...]) -> int:
    return len(set(guess))


def _joined(message: str, parts: list[str], gaps: tuple[str, ...]) -> str:
    for part, gap in zip(parts, gaps, strict=False):
        if message.endswith("-"):
            message += gap + part.lstrip()
        elif message.endswith(" ") or part.startswith((" ", "\t")):
            message = f"{message.rstrip()} {part.lstrip()}"
        else:
            message += gap + part
    return message.rstrip()
