"""Real NATS servers with JetStream, on loopback."""

import platform
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

import trustme

from gpubus.base.settings import BusSettings
from gpubus.roles import ROLES, authorization_config
from gpubus_cli.install.debian import cache_dir, unpack
from gpubus_cli.install.nats_server import find_nats_server
from tests.rig.process import Process, free_port

DEBIAN_RELEASES = {"2.9": "bookworm", "2.10": "trixie"}


def nats_program(version):
    """That version's server from Debian, or None on another system."""
    if platform.system() != "Linux" or platform.freedesktop_os_release()["ID"] != "debian":
        return None
    folder = cache_dir() / f"nats-server-{version}"
    if not folder.exists():
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        query = ["indextargets", "--no-release-info", "--format=$(REPO_URI)", f"Release: {release}"]
        mirror = subprocess.check_output(["apt-get", *query], text=True).split()[0]
        unpack(["nats-server"], folder, source=f"deb {mirror} {DEBIAN_RELEASES[version]} main")
    return folder / "usr/sbin/nats-server"


class NatsServer(Process):
    """`args` are extra flags, such as `--config FILE`.

    With `disk_mib`, its storage is a file system of that size, in a mount namespace of its own.
    """

    def __init__(
        self, folder, *args, program=None, name="nats", storage_in_config=False, disk_mib=None
    ):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.storage = Path(folder) / f"{name}-storage"
        listen = ["--addr", "127.0.0.1", "--port", self.port]
        storage = [] if storage_in_config else ["--jetstream", "--store_dir", self.storage]
        prefix = []
        if disk_mib:
            self.storage.mkdir()
            mount = f'mount -t tmpfs -o size={disk_mib}m tmpfs "$0" && exec "$@"'
            prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, self.storage]
        super().__init__(
            [*prefix, program or find_nats_server(), *listen, *storage, *args],
            Path(folder) / f"{name}.log",
            ready=lambda server: "Server is ready" in server.output,
        )

    def restart(self, *, wipe=False):
        """Kill the server and start it on the same port; with `wipe`, on empty storage."""
        self.kill()
        if wipe:
            shutil.rmtree(self.storage)
        return self.start()


class SecureNats:
    """One server or a cluster, with TLS and a login for each role."""

    def __init__(self, folder, *, count=1, program=None):
        self.folder = Path(folder) / "nats"
        self.folder.mkdir()
        self.ca_file = self.folder / "ca.pem"
        self.renew_secrets()
        routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(count)]
        self.servers = []
        for number, route in enumerate(routes):
            name = f"nats-{number}"
            # A reload forgets these two if they are only flags.
            config, storage = self.folder / f"{name}.conf", Path(folder) / f"{name}-storage"
            config.write_text(
                f'server_name: {name}\njetstream {{ store_dir: "{storage}" }}\ninclude nats.conf\n'
            )
            flags = ["--config", config]
            if count > 1:
                flags += [
                    "--cluster_name",
                    "test",
                    "--cluster",
                    route,
                    "--routes",
                    ",".join(routes),
                ]
            self.servers.append(
                NatsServer(folder, *flags, program=program, name=name, storage_in_config=True)
            )
        self.url = ",".join(server.url for server in self.servers)

    def __enter__(self):
        for server in self.servers:
            server.start()
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.kill()

    def renew_secrets(self):
        """Writes new passwords and a new authority, which the servers take up on `reload`."""
        self.passwords = {role: secrets.token_urlsafe() for role in ROLES}
        for role, password in self.passwords.items():
            (self.folder / role).write_text(password + "\n")
        authority, pair = trustme.CA(), self.folder / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
        tls = f'tls {{ cert_file: "{pair}", key_file: "{pair}", timeout: 10 }}\n'
        (self.folder / "nats.conf").write_text(tls + authorization_config(self.passwords))

    def reload(self):
        for server in self.servers:
            server.signal(signal.SIGHUP)

    def restart(self, *, wipe=False):
        self.__exit__()
        for server in self.servers:
            server.restart(wipe=wipe)

    def settings(self, role):
        return BusSettings(
            nats_url=self.url,
            nats_user=role,
            nats_password_file=self.folder / role,
            nats_ca=self.ca_file,
            nats_replicas=len(self.servers),
        )

    def env(self, role):
        settings = self.settings(role)
        return {f"GPUBUS_{n.upper()}": getattr(settings, n) for n in settings.__struct_fields__}
