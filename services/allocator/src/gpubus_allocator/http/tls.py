"""TLS contexts that follow their files, so that a renewed certificate needs no restart."""

import ssl
from pathlib import Path

import structlog

from gpubus.base.errors import UserError

log = structlog.get_logger()


class Credentials:
    """With `peer_ca`, the other end must show a certificate from that authority."""

    def __init__(self, cert: Path, key: Path, peer_ca: Path | None = None) -> None:
        self._cert, self._key, self._peer_ca = cert, key, peer_ca
        try:
            self._stamp = self._read_stamp()
            self._server, self._client = self._load()
        except OSError as error:
            files = ", ".join(str(path) for path in (cert, key, peer_ca) if path)
            raise UserError(f"cannot use the TLS files {files}: {error}") from error

    def server(self) -> ssl.SSLContext:
        # A live context is never reloaded: a half-written pair would break every handshake.
        def use_newest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            self._refresh()
            connection.context = self._server

        self._server.sni_callback = use_newest
        return self._server

    def client(self) -> ssl.SSLContext:
        self._refresh()
        return self._client

    def _refresh(self) -> None:
        try:
            if (stamp := self._read_stamp()) != self._stamp:
                self._stamp = stamp
                self._server, self._client = self._load()
                log.info("certificate reloaded", path=str(self._cert))
        except OSError as error:
            log.warning("keeping the previous certificate", cause=str(error))

    def _read_stamp(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in (self._cert, self._key, self._peer_ca) if path]

    def _load(self) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in contexts:
            context.load_cert_chain(self._cert, self._key)
            # Replicas reach each other by pod address, which no certificate can name.
            context.check_hostname = False
            if self._peer_ca:
                context.load_verify_locations(self._peer_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        return contexts
