"""A Docker engine in namespaces of its own. It can pull nothing."""

import contextlib
import fcntl
import os
import subprocess

from gpubus_cli.install.debian import cache_dir, unpack
from tests.rig.network import iptables_folder
from tests.rig.programs import container_tools, containerd_folder, debian_13_source, program


class Docker:
    """Its storage stays in the user's cache folder, so that builds reuse their layers."""

    def __init__(self, namespaces):
        self.namespaces = namespaces
        self._storage = cache_dir() / "docker-storage"
        self._compose = program("docker-compose")
        root = unpack(
            ["docker.io", "docker-cli"], cache_dir() / "docker", source=debian_13_source()
        )
        folders = [root / "usr/bin", root / "usr/sbin", containerd_folder(), iptables_folder()]
        folders += [container_tools() / "usr/sbin", os.environ["PATH"]]
        self.url = f"unix://{namespaces.path('/run/docker.sock')}"
        path = ":".join(map(str, folders))
        self._env = {"PATH": path, "HOME": str(namespaces.folder), "DOCKER_HOST": self.url}
        self._env["DOCKER_BUILDKIT"] = "0"  # Compose wants a newer buildx than Debian has.
        config = namespaces.folder / "dockerd.json"
        config.write_text("{}")
        self.daemon = namespaces.process(
            "dockerd",
            [
                *("dockerd", "--rootless", f"--config-file={config}", "--userland-proxy=false"),
                *(
                    "--host=unix:///run/docker.sock",
                    "--dns=127.0.0.1",
                    f"--data-root={self._storage}",
                ),
            ],
            env={"PATH": path, "HOME": "/run/home", "XDG_RUNTIME_DIR": "/run"},
            ready=lambda daemon: "API listen on" in daemon.output,
        )

    def __enter__(self):
        self._storage.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(self._storage.with_suffix(".lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.daemon.start()
            stack.callback(self.daemon.stop)
            self._remove_leftovers()
            stack.callback(self._remove_leftovers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __call__(self, *args, **options):
        """Run `docker` and return what it printed."""
        return self._run("docker", *args, **options)

    def compose(self, *args, **options):
        return self._run(self._compose, *args, **options)

    def _run(self, *command, cwd=None, stdin=""):
        result = subprocess.run(
            [*map(str, command)],
            env=self._env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{command}:\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def _remove_leftovers(self):
        if containers := self("ps", "--all", "--quiet").split():
            self("rm", "--force", *containers)
        self("volume", "prune", "--all", "--force")
        self("network", "prune", "--force")
