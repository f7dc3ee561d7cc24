"""Reads YAML and JSON files into typed structs.

Scalars stay text until the target type says what they are. So `"4"` and `4` are the same count,
and a label written `1.10` or `no` keeps its spelling.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from gpubus.base.errors import UserError
from gpubus.base.validation import convert

T = TypeVar("T")

MAX_FILE_BYTES = 512 * 2**20
# Parsed, a file takes some 50 times its size in memory, and one document is held whole.
MAX_SINGLE_DOCUMENT_BYTES = 16 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 10_000_000

_JSON_ESCAPE = re.compile(rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")
_HINTS = {
    rb"^ *\t": "indent with spaces, not tabs",
    rb"^```": "remove the Markdown fence",
    rb"\xc2\xa0": "replace the no-break spaces, as from a web page, with plain ones",
    rb"\{\{": "render the template first, as with `helm template`",
}
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


def read_documents(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Iterator[Any]:
    """The file's documents without the empty ones. The path `-` is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            # A file that is too large is not read at all; a pipe is, up to the limit.
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)
        if too_large or len(data) > max_bytes:
            raise UserError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
        # JSON is YAML, but for the way it escapes characters beyond 16 bits.
        if data.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
            data = _JSON_ESCAPE.sub(_as_yaml_escape, data)
        yield from (document for document in _Builder(data).documents() if document is not None)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        hint = _hint(data, mark.line) if mark else ""
        raise UserError(f"{path}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]})") from error


def read_one(path: Path, target: type[T]) -> T:
    documents = list(read_documents(path, MAX_SINGLE_DOCUMENT_BYTES))
    if len(documents) != 1:
        raise UserError(f"{path}: expected one document, found {len(documents)}")
    document = documents[0]
    if isinstance(document, dict):
        # As in Compose files, top-level x- keys only hold anchors.
        document = {key: value for key, value in document.items() if not key.startswith("x-")}
    return convert(document, target, str(path))


def _hint(data: bytes, line: int) -> str:
    """What the parser's words leave out. It may stumble only on the line after the fault."""
    lines = data.split(b"\n", line + 1)[max(0, line - 1) : line + 1]
    for pattern, hint in _HINTS.items():
        if any(re.search(pattern, text) for text in lines):
            return f"; {hint}"
    return ""


def _as_yaml_escape(match: re.Match[bytes]) -> bytes:
    return match[0] if match[0] == b"\\\\" else b"\\U%08x" % ord(json.loads(b'"%s"' % match[0]))


class _Builder:
    """Builds values from parser events: PyYAML's own composer bounds neither depth nor aliases,
    and lets a repeated key silently win."""

    def __init__(self, data: bytes) -> None:
        self._next = yaml.CSafeLoader(data).get_event
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # with its size and height
        self._values = 0
        self._aliased_values = 0
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        while (event := self._next()) is not None:
            if type(event) is yaml.DocumentStartEvent:
                yield self._value(self._next(), 0)

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event, depth)
        self._values += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = None if not event.style and event.value in _NULLS else event.value
            if event.anchor:
                self._anchors[event.anchor] = value, 1, 0
            return value
        values_before, deepest_before = self._values - 1, self._deepest
        self._deepest = 0
        self._reach(depth + 1, event)
        if kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _reach(self, depth: int, event: Any) -> None:
        if depth > MAX_DEPTH:
            raise _problem(f"nested deeper than the limit of {MAX_DEPTH}", event)
        self._deepest = max(self._deepest, depth)

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _problem(f"no anchor is named {event.anchor}", event)
        value, size, height = self._anchors[event.anchor]
        self._reach(depth + height, event)
        self._values += size
        self._aliased_values += size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise _problem(f"aliases expand past the limit of {MAX_ALIASED_VALUES} values", event)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key, value = self._value(event, depth), self._value(self._next(), depth)
            if not isinstance(key, str):
                raise _problem("a key must be text", event)
            # `{count:4}` is one key without a value, which would be dropped below.
            if (value is None and ":" in key) or "\N{NO-BREAK SPACE}" in key:
                raise _problem(f"the key {key!r} needs a plain space after its colon", event)
            if key in mapping:
                raise _problem(f"the key {key} appears twice", event)
            if key != "<<":
                mapping[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _problem("<< merges only mappings", event)
                merged = source | merged
        # As in Kubernetes, a key with no value is the same as no key.
        return {key: value for key, value in (merged | mapping).items() if value is not None}


def _problem(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
