"""`gpubus up` and `gpubus demo`."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.allocator.builders import card, inventories, node
from tests.cli.services import ROOT, publish_fleet
from tests.rig import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

FLEET = ROOT / "examples/fleet.yaml"


def processes_with(marker):
    """By process id, the command lines of those that have `marker` in their environment."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={marker}\0".encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")
    return found


@pytest.fixture
def scratch(gpubus, tmp_path):
    """The temporary folder of `up`, which also tells its processes from all others."""
    (folder := tmp_path / "scratch").mkdir()
    gpubus.env |= {"TMPDIR": folder, "GPUBUS_NATS_URL": ""}
    return folder


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM", "SIGKILL", "a service dies"])
def test_up_leaves_nothing_behind(gpubus, scratch, ending):
    port = free_port()
    up = gpubus.start("up", "--fleet", FLEET, "--nats-port", port)
    up.wait_for_output(f"gpubus status --nats-url nats://127.0.0.1:{port}")
    running = processes_with(scratch)
    assert len(running) == 5
    assert json.loads(up.output.splitlines()[0])["service"] in ("health", "allocator", "node-agent")

    if ending == "Ctrl-C":
        second = gpubus.run("up", "--fleet", FLEET, "--nats-port", port, check=False)
        assert f"port {port} is in use" in second.stderr
        os.killpg(up.pid, signal.SIGINT)
    elif ending == "a service dies":
        os.kill(next(pid for pid, words in running.items() if "health" in words), signal.SIGKILL)
    else:
        up.signal(getattr(signal, ending))
    status = up.wait()

    if ending == "SIGKILL":
        wait_until(lambda: not processes_with(scratch))
        return
    assert not processes_with(scratch) and not list(scratch.iterdir())
    assert "Traceback" not in up.output
    if ending == "a service dies":
        assert status == 1 and up.output.endswith("Error: health stopped: killed\n")
    else:
        assert status == 0


def test_up_says_what_is_missing(gpubus, scratch, tmp_path):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnvidia-ml.so.1")
        pytest.skip("this machine has a driver")
    (tmp_path / "kmsg").touch()
    nowhere = {"GPUBUS_DRIVER_ROOT": tmp_path, "GPUBUS_KERNEL_LOG": tmp_path / "kmsg"}
    result = gpubus.run("up", "--nats-port", 0, env=nowhere, check=False)
    error = result.stderr.splitlines()[-1]
    assert (
        result.returncode == 1 and "libnvidia-ml.so.1 was not found" in error and "--fleet" in error
    )
    assert result.stderr.count("no GPU driver") == 1 and not processes_with(scratch)


def test_up_and_demo_do_not_wait_for_a_named_server_that_is_away(gpubus):
    for process in (gpubus.start("up", "--fleet", FLEET), gpubus.start("demo")):
        assert process.wait() == 1
        assert "cannot reach NATS" in process.output and "unset GPUBUS_NATS_URL" in process.output


def test_demo_keeps_off_a_bus_that_is_in_use(nats, gpubus):
    publish_fleet(nats.url, inventories(node("real", card())))
    assert "has a fleet already" in gpubus.run("demo", check=False).stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_when_installed_elsewhere(tmp_path, source):
    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    copy, venv = tmp_path / "copy", tmp_path / "venv"
    for name in ("cli", "libs", "services"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    # The dependencies are borrowed. A folder that a .pth file names has its own .pth files
    # ignored, so the checkout's editable install stays out.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = next(venv.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = (venv / "bin/python", "-m", "pip"), ("--no-deps", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, copy)
        target = next(tmp_path.glob("*.whl"))
    else:
        git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
            run(*git, *step, cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--ignore-installed", "--no-compile", target)
    shutil.rmtree(copy)

    where = run(venv / "bin/python", "-c", "import gpubus_cli; print(gpubus_cli.__file__)")
    assert where.startswith(str(packages))
    assert (packages / "gpubus_cli/dashboard/page/index.html").exists()
    story = run(venv / "bin/gpubus", "demo")
    assert story.count("Xid 79: the GPU fell off") >= 4
    rows = [line.split()[:2] for line in story.splitlines()]
    for row in ("notebook placed", "train-1 pending", "batch released", "urgent-1 placed"):
        assert f"default/{row}".split() in rows
