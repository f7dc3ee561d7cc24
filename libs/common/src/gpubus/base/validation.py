"""A document's plain values turned into structs, with errors in the words of the file's author."""

import re
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from gpubus.base.errors import UserError, suggest

T = TypeVar("T")

# High enough to pass every Kubernetes field that our structs skip.
_MISSPELLING_LIKENESS = 0.86
_STEP = re.compile(r"\.([^.\[]+)|\[(\d+|\.\.\.)\]")
_WORDS = {
    "Object contains unknown field": "unknown key",
    "Object missing required field": "missing key",
    "Invalid enum value": "unknown value",
    "Expected": "expected",
    " | null": "",
    "`object`": "a mapping",
    "`array`": "a list",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`str`": "text",
    "`null`": "nothing",
    "`": "",
}


def convert(document: Any, target: type[T], place: str) -> T:
    try:
        return msgspec.convert(document, target, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        path = path.removesuffix("`")
        kind, value = _at(path, types.type_info(target), document)
        hint = ""
        if isinstance(kind, types.LiteralType):
            names = list(map(str, kind.values))
            hint = suggest(str(value), names) or f"; use {', '.join(names)}"
        elif unknown := re.search(r"unknown field `(.*)`", problem):
            names = list(_fields(kind))
            hint = suggest(unknown[1], names) or f"; the keys are {', '.join(names)}"
        elif isinstance(value, str):
            problem = f"{problem.removesuffix(', got `str`')}, got {value[:80]!r}"
        for jargon, words in _WORDS.items():
            problem = problem.replace(jargon, words)
        raise UserError(f"{_place(place, path)}: {problem}{hint}") from error


def check_spelling(document: Any, target: type, place: str) -> None:
    """For structs that skip unknown keys: refuses a key that is nearly one of theirs."""

    def check(value: Any, kind: types.Type, path: str) -> None:
        if isinstance(value, list) and isinstance(kind, types.CollectionType):
            for index, item in enumerate(value):
                check(item, _bare(kind.item_type), f"{path}[{index}]")
        elif isinstance(value, dict) and (fields := _fields(kind)):
            for key, item in value.items():
                if key in fields:
                    if not isinstance(item, str) and key != "status":
                        check(item, fields[key], f"{path}.{key}")
                elif hint := _misspelt(key, tuple(fields)):
                    raise UserError(f"{_place(place, path)}: unknown key {key}{hint}")

    check(document, _shape(target), "")


@lru_cache(maxsize=4096)
def _misspelt(key: str, names: tuple[str, ...]) -> str:
    # A longer name that starts alike is another field, as restartPolicyRules is.
    near = (name for name in names if abs(len(name) - len(key)) <= 2)
    shuffled = (name for name in names if sorted(name) == sorted(key))
    return suggest(key, near, _MISSPELLING_LIKENESS) or suggest(key, shuffled)


def _place(place: str, path: str) -> str:
    return f"{place}, at {path.removeprefix('.')}" if path else place


def _at(path: str, kind: types.Type, value: Any) -> tuple[types.Type, Any]:
    """The type and the value at one of msgspec's paths, which do not name a mapping's key."""
    for key, index in _STEP.findall(path):
        if key in _fields(kind):
            kind, value = _fields(kind)[key], value[key]
        elif index.isdecimal() and isinstance(kind, types.CollectionType):
            kind, value = _bare(kind.item_type), value[int(index)]
        else:
            return types.AnyType(), None
    return kind, value


@cache
def _shape(target: type) -> types.Type:
    return types.type_info(target)


def _fields(kind: types.Type) -> dict[str, types.Type]:
    return _struct_fields(kind.cls) if isinstance(kind, types.StructType) else {}


@cache
def _struct_fields(struct: type) -> dict[str, types.Type]:
    kind = _shape(struct)
    assert isinstance(kind, types.StructType)
    return {field.encode_name: _bare(field.type) for field in kind.fields}


def _bare(kind: types.Type) -> types.Type:
    """Without its description and its `| None`."""
    if isinstance(kind, types.Metadata):
        return _bare(kind.type)
    return _bare(kind.types[0]) if isinstance(kind, types.UnionType) else kind
