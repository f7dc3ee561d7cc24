"""What travels on the bus: versioned JSON whose readers ignore fields they do not know."""

from contextlib import suppress
from typing import Protocol, TypeVar

import msgspec
from msgspec import Struct

VERSION = 1
MAX_MESSAGE_BYTES = 2**20 - 2**10  # NATS's default limit, less room for headers


class Message(Struct, frozen=True, kw_only=True, gc=False):
    version: int = VERSION


class Refusal(Message, frozen=True, kw_only=True):
    """The reply to a request that cannot be met."""

    error: str


class BadMessageError(Exception):
    def __init__(self, text: str, cause: str = "malformed") -> None:
        super().__init__(text)
        self.cause = cause


class _Versioned(Protocol):
    @property
    def version(self) -> int: ...


M = TypeVar("M", bound=_Versioned)

encode = msgspec.json.Encoder().encode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode(data: bytes, kind: type[M]) -> M:
    if len(data) > MAX_MESSAGE_BYTES:
        text = f"{kind.__name__} of {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}"
        raise BadMessageError(text, "oversized")
    try:
        message = msgspec.json.decode(data, type=kind)
    except _UNREADABLE as error:
        with suppress(*_UNREADABLE):  # A later version may have any shape.
            _check_version(msgspec.json.decode(data, type=Message).version, kind)
        raise BadMessageError(f"malformed {kind.__name__}: {error}") from error
    _check_version(message.version, kind)
    return message


def _check_version(version: int, kind: type) -> None:
    if version > VERSION:
        text = f"{kind.__name__} has version {version}; we read {VERSION}"
        raise BadMessageError(text, "newer_version")
