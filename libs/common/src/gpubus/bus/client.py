"""nats-py's client, made to outlive any error and any change of password or authority."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol.parser import PERMISSIONS_ERR

from gpubus.base.cancellation import keeping_cancellation
from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.roles import inbox_prefix


class NatsClient(Client):
    """Reads its files for every connection. One that is unreadable at the start is an error;
    later, its last contents stand in."""

    def __init__(self, settings: BusSettings) -> None:
        _require_private_methods()
        super().__init__()
        self._login = settings
        self._last_password = _read_password(settings.nats_password_file)
        self._last_tls = _read_authority(settings.nats_ca)

    def login_options(self) -> dict[str, Any]:
        """Arguments for `connect`."""
        options: dict[str, Any] = {"tls": self._last_tls}
        if user := self._login.nats_user:
            options |= {
                "user": user,
                "password": self._password,
                "inbox_prefix": inbox_prefix(user),
            }
        return options

    def _password(self) -> str:
        with suppress(UserError):
            self._last_password = _read_password(self._login.nats_password_file)
        return self._last_password

    @property
    def ssl_context(self) -> ssl.SSLContext:
        with suppress(UserError):
            self._last_tls = _read_authority(self._login.nats_ca)
        return self._last_tls or super().ssl_context

    # nats-py can swallow a cancellation wherever it waits, and a busy service would never stop.

    async def request(self, *args: Any, **options: Any) -> Msg:
        with keeping_cancellation():
            return await super().request(*args, **options)

    async def flush(self, *args: Any, **options: Any) -> None:
        with keeping_cancellation():
            await super().flush(*args, **options)

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        with keeping_cancellation():
            return await super()._flush_pending(force_flush)

    async def _connect_to_server(self, *args: Any) -> None:
        with keeping_cancellation():
            await super()._connect_to_server(*args)

    async def _process_connect_init(self) -> None:
        with keeping_cancellation():
            await super()._process_connect_init()

    async def _process_err(self, err_msg: str) -> None:
        # nats-py would close for good, as when a reloaded server drops an outdated password.
        if PERMISSIONS_ERR in err_msg:
            await super()._process_err(err_msg)
        else:
            error = nats.errors.Error(f"nats: {err_msg}")
            await self._error_cb(error)
            await self._process_op_err(error)


def _require_private_methods() -> None:
    """An override of a method that nats-py has renamed would be skipped without a word."""
    ours = ("_flush_pending", "_connect_to_server", "_process_connect_init", "_process_err")
    if missing := [name for name in (*ours, "_process_op_err") if not hasattr(Client, name)]:
        raise UserError(
            f"the installed nats-py lacks {', '.join(missing)}, on which gpubus relies; "
            "install the version that gpubus requires"
        )


def _read_password(path: Path | None) -> str:
    if path is None:
        return ""
    try:
        password = path.read_text("utf-8-sig").strip()
    except OSError as error:
        raise UserError(f"--nats-password-file {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"--nats-password-file {path} is not UTF-8 text") from None
    if not password:
        raise UserError(f"--nats-password-file {path} is empty")
    return password


def _read_authority(path: Path | None) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=path) if path else None
    except OSError as error:
        raise UserError(f"--nats-ca {path}: {error.strerror}") from None
