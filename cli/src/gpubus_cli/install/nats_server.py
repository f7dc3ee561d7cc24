"""Finding a nats-server program for local use."""

import shutil
from pathlib import Path

from gpubus.base.errors import UserError
from gpubus_cli.install.debian import cache_dir, unpack


def find_nats_server() -> Path:
    """The program on PATH, or else Debian's, fetched once into the user's cache folder."""
    if on_path := shutil.which("nats-server"):
        return Path(on_path)
    try:
        return unpack(["nats-server"], cache_dir() / "nats-server") / "usr/sbin/nats-server"
    except UserError as error:
        raise UserError(
            f"nats-server is not on PATH, and Debian's package could not be fetched ({error}). "
            "Install it with `sudo apt install nats-server` or `brew install nats-server`, "
            "or name a running server with --nats-url."
        ) from None
