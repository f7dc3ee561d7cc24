"""Finds the driver's messages in a saved log, behind any prefix. No I/O.

Only lines with a telltale word are looked at, and only a bounded stretch around each.
"""

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

from gpubus_node_agent.kernel_log.parser import MAX_RECORD_LENGTH, Entry
from gpubus_node_agent.kernel_log.saved import markup, prefixes, wrapping
from gpubus_node_agent.kernel_log.saved.messages import (
    BY_A_PROCESS,
    UNKNOWN,
    Found,
    is_whole,
    judge,
    parse,
)

_CONTEXT_LENGTH = 4096  # on each side of a line; a record of journalctl -o verbose fits
_MAX_PREFIX_LENGTH = 400
_MAX_NAME_LENGTH = 15  # of a process
_MAX_NESTING = 3  # of quoted strings

_NVRM_AS_NUMBERS = "[78,86,82,77,"  # journalctl's JSON, for a message that is not UTF-8
# Each message has two of these, so that a line break inside one does not hide it.
_TELLTALES = ("NVRM", "Xid", "GPU", "nvidia", "AER", _NVRM_AS_NUMBERS)
_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d"
_START = re.compile(
    rf"NVRM:(?:\s+Xid \()?|nvidia-nvswitch\d+:\s+S(?:Xid \()?|SXid \(|Xid \((?=PCI|[0-9a-f]{{4}}:)"
    rf"|nvidia {_ADDRESS}: (?:AER|PCIe Bus Error|[Cc]an't recover)"
    rf"|pcieport {_ADDRESS}: AER: [Dd]evice recovery"
)
_FRAGMENT = re.compile(
    r"NVRM[^\w\s]|\bS?Xid\W{1,3}(?:PCI|\d)|fallen off|RmInitAdapter|" + re.escape(_NVRM_AS_NUMBERS)
)
_NEW_RECORD = re.compile(rf"[> \t]*(?:\n|\Z)|.{{0,120}}?(?:{prefixes.TIME_STAMP})")
_OPEN_NAME = re.compile(rf" name=[^,]{{0,{_MAX_NAME_LENGTH}}}\Z")
_NEXT_PREFIX = re.compile(r"(?:\\n|\\x0a|#012|', ')?\s*(?:\[[^\[\]]*\] *)?\Z")
_PROBE_FAILURE = "NVRM: The NVIDIA GPU"
_REST_OF_PROBE_FAILURE = re.compile(r"NVRM: (?:\(PCI ID|fallen)|fallen off")


class MessageFinder:
    """Takes a log in blocks of whole lines, and gives each message with its line's number."""

    def __init__(self, nesting: int = 0) -> None:
        self.lines_examined = 0  # those with a telltale word, which take most of the time
        self._nesting = nesting
        self._text = ""
        self._position = 0  # Lines before this offset are done with.
        self._taken = 0  # Those before this one are part of a message.
        self._probe_failure_ends = 0
        self._line = 1  # at the start of the text

    def feed(self, block: str, last: bool = False) -> Iterator[tuple[int, Found]]:
        text = self._text = self._text + markup.plain_text(block)
        # Lines near the end wait for the next block, in which they may go on.
        stop = len(text) if last else text.rfind("\n", 0, max(0, len(text) - _CONTEXT_LENGTH)) + 1
        line, counted = self._line, 0
        for start in _telltale_lines(text, self._position, stop):
            self.lines_examined += 1
            if start >= self._taken:
                for offset, found in self._read(start):
                    line += text.count("\n", counted, offset)
                    counted = max(counted, offset)
                    yield line, found
        done = max(0, stop - _CONTEXT_LENGTH)
        self._line = line + text.count("\n", counted, done) - text.count("\n", done, counted)
        self._text, self._position = text[done:], stop - done
        self._taken -= done
        self._probe_failure_ends -= done

    def _read(self, start: int) -> Iterator[tuple[int, Found]]:
        saved = self._line_at(start)
        line, end = markup.plain_line(saved), start + len(saved) + 1
        # Most lines are dmesg's or syslog's, and whole. They need none of the care below.
        if (first := _START.search(line)) and prefixes.is_usual(line[: first.start()]):
            message = line[first.start() :]
            alone = _NEW_RECORD.match(self._text, end) and not _START.search(line, first.end())
            if alone and is_whole(entry := parse(message)):
                self._taken = end
                yield start, judge(message, entry, 1)
                return
        if first is None and (broken := self._broken_start(start, saved)):
            start, column = broken
            line = self._line_at(start)
            self._taken = start + len(line) + 1
            messages = self._message(start, line, column)
        else:
            self._taken = end
            messages = self._messages(start, line)
        for found in messages:
            ends_failure = start < self._probe_failure_ends and found.problem == UNKNOWN
            if not (ends_failure and _REST_OF_PROBE_FAILURE.search(found.text)):
                yield start, found

    def _line_at(self, start: int) -> str:
        end = self._text.find("\n", start)
        return self._text[start:end] if end >= 0 else self._text[start:]

    def _broken_start(self, start: int, line: str) -> tuple[int, int] | None:
        """The line and column of a message that was wrapped within its first words."""
        pairs = [(start, line, self._text[start + len(line) + 1 : start + len(line) + 100])]
        if 0 < start > self._taken:
            before = self._text.rfind("\n", 0, start - 1) + 1
            if start - before < _MAX_PREFIX_LENGTH:
                pairs.append((before, self._text[before : start - 1], line[:100]))
        for offset, upper, lower in pairs:
            for gap in ("", " "):
                rest = wrapping.unquoted(lower, upper).lstrip()
                found = _START.search(upper.rstrip() + gap + rest)
                if found and found.start() < len(upper.rstrip()) < found.end():
                    return offset, found.start()
        return None

    def _messages(self, start: int, line: str) -> Iterator[Found]:
        """A line holds several where the line ends were lost or escaped."""
        columns = [
            found.start()
            for found in _START.finditer(line)
            if " name=" not in line[max(0, found.start() - _MAX_NAME_LENGTH - 6) : found.start()]
        ]
        if not columns:
            if _FRAGMENT.search(line):
                yield Found(line.strip(), problem=UNKNOWN)
            return
        quoted = markup.is_in_quotes(line[: columns[0]]) and self._nesting < _MAX_NESTING
        if self._by_a_process(start, line, columns[0], quoted):
            yield Found(line.strip(), problem=BY_A_PROCESS)
        elif quoted:
            # Each string is a log of its own, and may have many lines.
            yield from [
                found
                for string in markup.quoted_strings(line)
                for _, found in MessageFinder(self._nesting + 1).feed(string, last=True)
            ] or [Found(line.strip(), problem=UNKNOWN)]
        else:
            for column, following in pairwise(columns):
                message = line[column : min(following, column + MAX_RECORD_LENGTH)]
                message = _NEXT_PREFIX.sub("", message, 1)
                entry = parse(message) or self._probe_failure(start, line, column)
                yield judge(message, entry, 1)
            yield from self._message(start, line, columns[-1])

    def _by_a_process(self, start: int, line: str, column: int, quoted: bool) -> bool:
        prefix = line[max(0, column - _MAX_PREFIX_LENGTH) : column]
        if prefixes.is_journal_field(prefix):
            before = self._text[max(0, start - _CONTEXT_LENGTH) : start]
            after = self._text[self._taken - 1 : self._taken + _CONTEXT_LENGTH - 1]
            return prefixes.journal_names_another_writer(before, after)
        if line.count("_TRANSPORT") == 1:
            return prefixes.journal_names_another_writer(line, "")
        return prefixes.names_another_writer(
            line.partition('"')[0][-_MAX_PREFIX_LENGTH:] if quoted else prefix
        )

    def _message(self, start: int, line: str, column: int) -> Iterator[Found]:
        """The last message of a line, with the lines that continue it."""
        prefix = line[max(0, column - _MAX_PREFIX_LENGTH) : column]
        message = line[column : column + MAX_RECORD_LENGTH]
        if times := prefixes.repeats(prefix):
            message = message.removesuffix("]")
        entry = parse(message) or self._probe_failure(start, line, column)
        if following := self._following(line):
            nearby = self._text[max(0, start - 1000) : self._taken + 1000].split("\n")[1:-1]
            # Without time stamps, a wrapped line looks like any other.
            stamped = prefixes.has_time_stamp(prefix)
            likely = wrapping.wrapped_lines(line, following, nearby) if stamped else 0
            inside_words = wrapping.breaks_words(line, nearby)
            parts = [wrapping.unquoted(part, line) for part in following]
            message, joined, count = wrapping.join(message, parts, likely, inside_words)
            entry = joined or entry
            self._taken += sum(len(taken) + 1 for taken in following[:count])
        yield judge(message.rstrip(), entry, times or 1)

    def _following(self, line: str) -> list[str]:
        """The next lines, as far as they may continue this one."""
        *lines, _ = f"{self._text[self._taken : self._taken + MAX_RECORD_LENGTH]}\n".split("\n")
        # dmesg indents what follows a line end inside a process's name.
        if _OPEN_NAME.search(line[-30:]) and _indent(lines[0]) > _indent(line):
            return lines[:1]
        may_continue = takewhile(
            lambda next_line: not (_NEW_RECORD.match(next_line) or "NVRM:" in next_line), lines
        )
        return [*may_continue][: wrapping.MAX_WRAPPED_LINES]

    def _probe_failure(self, start: int, line: str, column: int) -> Entry | None:
        """The one message of three lines, each with the driver's name and perhaps a prefix."""
        record = line[column : column + MAX_RECORD_LENGTH]
        if not _PROBE_FAILURE.startswith(record[: len(_PROBE_FAILURE)]):
            return None
        lines = self._text[self._taken : self._taken + MAX_RECORD_LENGTH].split("\n")
        for gap in (" ", ""):
            entry = parse(gap.join([record, *(wrapping.unquoted(part, line) for part in lines)]))
            if entry and entry.kind == "fallen_off_bus":
                self._probe_failure_ends = start + MAX_RECORD_LENGTH
                return entry
        return None


def _telltale_lines(text: str, start: int, stop: int) -> list[int]:
    """Where they start. One search for each word is faster than a pattern for them all."""
    lines = set()
    for word in _TELLTALES:
        position = start
        while (found := text.find(word, position, stop)) >= 0:
            lines.add(text.rfind("\n", position, found) + 1 or position)
            position = text.find("\n", found) + 1 or stop
    return sorted(lines)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
