"""Requests to the API server. The official client supplies credentials; aiohttp does the rest."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from gpubus.base.errors import UserError

T = TypeVar("T")

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

REQUEST_TIMEOUT_SECONDS = 15
_THROTTLED_TRIES = 10  # as client-go
_TOKEN_RECHECK_SECONDS = 10


class ApiError(Exception):
    """`status` is 0 when no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}" if status else message)
        self.status = status

    @property
    def outcome_unknown(self) -> bool:
        """The write may have been applied, or may yet be."""
        return self.status == 0 or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class _Status(msgspec.Struct):
    message: str


class Kube:
    """A client for one API server. Every failure is an `ApiError`."""

    def __init__(self, session: aiohttp.ClientSession, configuration: Any) -> None:
        self._session = session
        self._configuration = configuration
        self._base_url = configuration.host.rstrip("/")
        self._authorization: dict[str, str] = {}
        self._authorization_expiry = 0.0

    async def get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        return msgspec.json.decode(await self.request("GET", path, query=query), type=kind)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
        wait_if_throttled: bool = True,
    ) -> bytes:
        async with self.open(
            method,
            path,
            body,
            content_type=content_type,
            query=query,
            tries=_THROTTLED_TRIES if wait_if_throttled else 1,
        ) as response:
            return await response.read()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
        tries: int = _THROTTLED_TRIES,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response. Any failure, also while its body is read, is an `ApiError`."""
        try:
            for tries_left in reversed(range(tries)):
                async with self._session.request(
                    method,
                    URL(self._base_url + path, encoded=True),
                    params=query,
                    data=None if body is None else msgspec.json.encode(body),
                    headers={"Content-Type": content_type, **self._credentials()},
                    timeout=aiohttp.ClientTimeout(total=timeout_seconds),
                    server_hostname=self._configuration.tls_server_name,
                ) as response:
                    if response.ok:
                        yield response
                        return
                    if response.status != HTTPStatus.TOO_MANY_REQUESTS or not tries_left:
                        raise ApiError(response.status, _message(await response.read()))
                retry_after = response.headers.get("Retry-After", "")
                await asyncio.sleep(int(retry_after) if retry_after.isdecimal() else 1)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"no answer from the API server: {error!r}") from error

    def _credentials(self) -> dict[str, str]:
        if time.monotonic() > self._authorization_expiry:
            # auth_settings runs the refresh hook, which rereads rotated and expired tokens.
            settings = self._configuration.auth_settings().values()
            self._authorization = {setting["key"]: setting["value"] for setting in settings}
            self._authorization_expiry = time.monotonic() + _TOKEN_RECHECK_SECONDS
        return self._authorization


def _message(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Status).message
    except msgspec.DecodeError:
        return body[:200].decode(errors="replace")


def has_cluster(kubeconfig: Path | None) -> bool:
    """~/.kube/config is never used unasked: a local trial must not reach a real cluster."""
    return kubeconfig is not None or "KUBERNETES_SERVICE_HOST" in os.environ


@asynccontextmanager
async def connect_kube(kubeconfig: Path | None) -> AsyncIterator[Kube]:
    """Uses the kubeconfig or, without one, the pod's service account."""
    import yaml
    from kubernetes import client, config

    configuration = client.Configuration()
    try:
        if kubeconfig:
            config.load_kube_config(
                str(kubeconfig), client_configuration=configuration, persist_config=False
            )
        else:
            config.load_incluster_config(configuration)
        context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError) as error:
        raise UserError(f"cannot use {kubeconfig or 'the service account'}: {error}") from error
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context if configuration.verify_ssl else False, limit=0),
        # Compression costs both ends more than it saves inside a cluster.
        headers={"User-Agent": "gpubus", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=configuration.proxy,
        read_bufsize=2**20,
    ) as session:
        yield Kube(session, configuration)
