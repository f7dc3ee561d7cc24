"""Moving the test itself into the network of a machine of one's own."""

import contextlib
import urllib.request
from pathlib import Path

from gpubus_cli.install.debian import cache_dir, unpack
from tests.rig.relay import join

_IPTABLES = ["iptables", "libip4tc2", "libip6tc2", "libxtables12"]


@contextlib.contextmanager
def in_network_of(namespaces):
    """This thread, and all that it starts, reaches that machine's addresses and no others.

    Fetch what you need first.
    """
    with (
        Path("/proc/thread-self/ns/net").open() as here,
        Path(f"/proc/{namespaces.init_pid}/ns/net").open() as there,
    ):
        join(there)
        try:
            yield
        finally:
            join(here)


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url) as response:
        return response.read().decode()


def iptables_folder():
    """A folder for PATH with the iptables commands, which Docker and kube-proxy call."""
    root = unpack(_IPTABLES, cache_dir() / "iptables")
    extensions = next(root.glob("usr/lib/*/xtables"))
    folder = root / "commands"
    folder.mkdir(exist_ok=True)
    for name in ("iptables", "iptables-save", "iptables-restore"):
        if not (folder / name).exists():
            (folder / name).write_text(
                f"#!/bin/sh\nexport LD_LIBRARY_PATH='{extensions.parent}' "
                f"XTABLES_LIBDIR='{extensions}'\n"
                f"exec '{root}/usr/sbin/xtables-legacy-multi' {name} \"$@\"\n"
            )
            (folder / name).chmod(0o755)
    return folder
