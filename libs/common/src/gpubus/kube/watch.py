"""List, then watch, for ever."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Generic, NoReturn, TypeVar

import msgspec
import structlog
from aiohttp import ClientResponse
from msgspec import Raw, Struct, field

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Object

log = structlog.get_logger()

K = TypeVar("K", bound=Object)

_PAGE_SIZE = 2000
_SLICE_SECONDS = 0.01
_UNSERVED_SECONDS = 10.0
_WATCH_SECONDS = (60, 120)  # short, since this also bounds how long a dead connection goes unseen
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0


class _PageMetadata(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")


class _Page(Struct, Generic[K]):
    metadata: _PageMetadata
    items: list[K] | None = None


class _Event(Struct, gc=False):
    type: str
    object: Raw


class _Failure(Struct):
    code: int = HTTPStatus.INTERNAL_SERVER_ERROR
    message: str = ""


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_bookmark = msgspec.json.Decoder(Object).decode


class Watch(Generic[K]):
    """Calls `on_update` for each object and change, and `on_delete` with the UID of each that goes.

    `synced` is set once a whole list has been handed over, and cleared while one is repeated.
    An `optional` kind that the cluster does not serve counts as empty, and is asked for again.
    """

    def __init__(
        self,
        kube: Kube,
        path: str,
        kind: type[K],
        on_update: Callable[[K], None],
        on_delete: Callable[[str], None],
        query: Mapping[str, str] | None = None,
        *,
        optional: bool = False,
    ) -> None:
        self._optional = optional
        self._yielded_at = 0.0
        self.synced = asyncio.Event()
        self.last_change = "0"  # the version of the last list or change that was handed over
        self._kube = kube
        self._path = path
        self._query = dict(query or {})
        self._page_type: type[_Page[K]] = _Page[kind]  # type: ignore[valid-type]
        self._decode = msgspec.json.Decoder(kind).decode
        self._on_update = on_update
        self._on_delete = on_delete
        self._uids: set[str] = set()
        self._version = ""
        self._stale = True
        self._response: ClientResponse | None = None

    def has_seen(self, version: str) -> bool:
        """Versions of one resource are numbers that only grow."""
        return self.synced.is_set() and int(self._version) >= int(version)

    def relist(self) -> None:
        """Once `synced` is set again, all that was written before this call has been seen."""
        self._stale = True
        self.synced.clear()
        if self._response:
            self._response.close()

    async def run(self) -> NoReturn:
        backoff_seconds = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                while self._stale or not self.synced.is_set():
                    self._stale = False
                    await self._list()
                    if not self._stale:
                        self.synced.set()
                await self._watch()
                backoff_seconds = _FIRST_BACKOFF_SECONDS
            except ApiError as error:
                if self._optional and error.status == HTTPStatus.NOT_FOUND:
                    await self._be_empty()
                    continue
                if not self._stale:
                    log.warning("watch interrupted", path=self._path, cause=str(error))
                    backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                # "Too large resource version" (504) means the store was restored from a backup.
                if error.status in (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT):
                    self.relist()
            await asyncio.sleep(backoff_seconds)

    async def _be_empty(self) -> None:
        while self._uids:
            self._on_delete(self._uids.pop())
        self.synced.set()
        await asyncio.sleep(_UNSERVED_SECONDS)
        self._stale = True

    async def _share_the_loop(self) -> None:
        await asyncio.sleep(0)
        self._yielded_at = time.monotonic()

    async def _list(self) -> None:
        listed: set[str] = set()
        query = self._query | {"limit": str(_PAGE_SIZE)}
        while True:
            page = await self._kube.get(self._path, self._page_type, query)
            for item in page.items or ():
                listed.add(item.metadata.uid)
                self._uids.add(item.metadata.uid)
                self._on_update(item)
                if time.monotonic() > self._yielded_at + _SLICE_SECONDS:
                    await self._share_the_loop()
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        for uid in self._uids - listed:
            self._on_delete(uid)
        self._uids, self._version = listed, page.metadata.resource_version
        self.last_change = self._version

    async def _watch(self) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        async with self._kube.open(
            "GET", self._path, query=query, timeout_seconds=seconds + 10
        ) as response:
            self._response = response
            if self._stale:
                return
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                self._yielded_at = time.monotonic()
                for line in lines:
                    self._handle(_decode_event(line))
                    if time.monotonic() > self._yielded_at + _SLICE_SECONDS:
                        await self._share_the_loop()

    def _handle(self, event: _Event) -> None:
        if event.type == "ERROR":
            failure = msgspec.json.decode(event.object, type=_Failure)
            raise ApiError(failure.code, failure.message)
        if event.type == "BOOKMARK":
            self._version = _decode_bookmark(event.object).metadata.resource_version
            return
        item = self._decode(event.object)
        self._version = self.last_change = item.metadata.resource_version
        if event.type == "DELETED":
            self._uids.discard(item.metadata.uid)
            self._on_delete(item.metadata.uid)
        else:
            self._uids.add(item.metadata.uid)
            self._on_update(item)
