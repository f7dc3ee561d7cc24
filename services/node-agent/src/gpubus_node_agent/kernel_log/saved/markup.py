"""Takes away what terminals, web pages and export formats add to a log's text."""

import html
import json
import re
from collections.abc import Iterator

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(r"\r{1,3}\n?")
_TYPOGRAPHY = {
    **dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " "),
    **dict.fromkeys("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{SOFT HYPHEN}", ""),
    **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
}
# Colours as `less`, `cat -v` and rsyslog spell them, and the tags of a saved page.
_MARKUP = re.compile(
    r"(?:ESC|\^\[|#033)\[[0-9;]*m|</?(?:a|b|br|code|div|em|mark|p|pre|span|t[dr])\b[^<>]{0,200}>"
)
_ENTITY = re.compile(r"&#?\w{1,8};")
_STRING = re.compile(r'"((?:[^"\\]|\\.|"")*+)"?')


def plain_text(text: str) -> str:
    """For a whole log, whose lines stay as they are numbered."""
    if "\r" in text:
        text = _LINE_END.sub(_line_ends, text.replace("\r\n", "\n") if "\r\r" not in text else text)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if not text.isascii():
        for character, plain in _TYPOGRAPHY.items():
            text = text.replace(character, plain)
    return text


def _line_ends(match: re.Match[str]) -> str:
    # A serial console doubles the carriage return.
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])


def plain_line(line: str) -> str:
    if "<" in line or "[0m" in line:
        line = _MARKUP.sub("", line)
    if "&" in line:
        line = plain_text(_ENTITY.sub(lambda entity: html.unescape(entity[0]), line))
    return line


def is_in_quotes(prefix: str) -> bool:
    return (prefix.count('"') - prefix.count('\\"')) % 2 == 1


def quoted_strings(line: str) -> Iterator[str]:
    """The values in a line of JSON, CSV or logfmt. The last may have lost its closing quote."""
    for match in _STRING.finditer(line):
        try:
            yield json.loads(f'"{match[1]}"', strict=False).encode(errors="replace").decode()
        except ValueError:
            yield match[1].replace('""', '"')
