"""What every command does alike."""

import json
import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpubus_cli.install.nats_server import find_nats_server
from gpubus_cli.main import COMMANDS
from gpubus_cli.output import render
from tests.cli.services import ROOT, in_terminal
from tests.rig import Process, free_port
from tests.rig.command import GPUBUS

FLEET, PODS = ROOT / "examples/fleet.yaml", ROOT / "examples/pods.yaml"


def test_version_and_help(invoke):
    assert invoke("--version").stdout == f"gpubus, version {version('gpubus')}\n"
    for name in COMMANDS:
        assert f"  {name} " in invoke("-h").stdout
        assert invoke(name, "--help").stdout.startswith(f"Usage: gpubus {name} ")


def test_help_loads_no_service():
    code = "import sys, gpubus_cli.main as m; m.main(['-h'], standalone_mode=False)\n"
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "msgspec", "nats", "yaml"} & set(loaded)


@pytest.mark.parametrize(
    ("args", "status", "error"),
    [
        (["stauts"], 2, "did you mean status?"),
        (["status", "--nod", "a"], 2, "--node"),
        (["plan", "--fleet", FLEET, PODS, "--node-policy", "binpak"], 2, "did you mean binpack?"),
        (["dashboard", "--port", "http"], 2, "--port (GPUBUS_PORT)"),
        (["plan", "--fleet", "nowhere.yaml", PODS], 1, "nowhere.yaml: No such file"),
        (["plan", "--fleet", FLEET, ROOT], 1, "Is a directory"),
        (["plan", "--fleet", PODS, FLEET], 1, "expected one document, found 4"),
    ],
)
def test_mistakes_have_an_exit_status_and_a_cause(invoke, args, status, error):
    result = invoke(*args)
    assert (result.exit_code, result.stdout) == (status, "") and error in result.stderr


def test_standard_input_and_variables(gpubus):
    result = gpubus.run(
        "plan", "-", stdin=PODS.read_text(), env={"GPUBUS_FLEET": FLEET, "GPUBUS_OUTPUT": "json"}
    )
    assert len(json.loads(result.stdout)["pods"]) == 6


@pytest.mark.slow
def test_completion_in_bash():
    def complete(*words):
        script = f"""eval "$(gpubus completion bash)"; COMP_WORDS=(gpubus {" ".join(words)})
            COMP_CWORD={len(words)}; _gpubus_completion gpubus; echo "${{COMPREPLY[@]}}" """
        env = {"PATH": f"{GPUBUS.parent}:{os.environ['PATH']}"}
        return subprocess.check_output(["bash", "-c", script], env=env, text=True).split()

    assert complete("d") == ["demo", "dashboard", "doctor"]
    assert complete("status", "--st") == ["--state"]
    assert complete("status", "--state", "un") == ["unhealthy", "unknown"]


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_named():
    def write_to(output):
        command = [GPUBUS, "plan", "--fleet", FLEET, PODS]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
        return result.returncode, result.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert write_to(pipe) == (141, "")
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as full:
            assert write_to(full) == (1, "Error: [Errno 28] No space left on device\n")


@pytest.mark.slow
def test_ctrl_c_while_reading_and_while_waiting_for_the_bus(gpubus, tmp_path):
    os.mkfifo(fifo := tmp_path / "pods")
    reading = gpubus.start("submit", fifo)
    with fifo.open("w"):
        reading.signal(signal.SIGINT)
        assert (reading.wait(), reading.output) == (130, "")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        waiting = gpubus.start("status", "--nats-url", f"nats://127.0.0.1:{mute.getsockname()[1]}")
        with mute.accept()[0]:
            waiting.signal(signal.SIGINT)
            assert (waiting.wait(), waiting.output) == (130, "")


@pytest.mark.slow
def test_an_unreachable_bus_is_named_by_every_command(gpubus):
    gpu = "--node", "n", "--gpu", "g"
    commands = [["status"], ["watch"], ["history"], ["explain", "p"], ["release", "p"]]
    commands += [["plan", PODS], ["submit", PODS], ["clear", *gpu]]
    with socket.create_server(("127.0.0.1", 0)) as mute:
        commands += [["status", "--nats-url", f"nats://127.0.0.1:{mute.getsockname()[1]}"]]
        for process in [gpubus.start(*command) for command in commands]:
            assert process.wait() == 1
            assert process.output.startswith("Error: cannot reach NATS at 127.0.0.1:")
            assert process.output.count("\n") == 1


@pytest.mark.slow
def test_a_nats_without_jetstream_is_no_traceback(gpubus, tmp_path):
    port = free_port()
    with Process(
        [find_nats_server(), "-a", "127.0.0.1", "-p", port], tmp_path / "nats.log"
    ) as nats:
        nats.wait_for_output("Server is ready")
        gpubus.env["GPUBUS_NATS_URL"] = f"nats://127.0.0.1:{port}"
        assert gpubus.run("status", check=False).stderr.startswith("Error: NATS failed")
        doctor = gpubus.run("doctor", "--kubelet-dir", tmp_path, check=False)
        assert "Fix: start nats-server with --jetstream" in doctor.stdout


CRASH = """
import sys, gpubus_health.main as health
from gpubus.runtime.tasks import together
from gpubus_cli.main import main
import structlog, typing

async def fail():
    try:
        {}["the first cause"]
    except KeyError as error:
        raise RuntimeError("the second") from error

async def run(settings):
    for level in ("debug", "info", "warning"):
        getattr(structlog.get_logger(), level)(f"a line of {level}")
    structlog.get_logger().info("ready")
    await together(together(fail()))

run.__annotations__, health.run = typing.get_type_hints(health.run), run
main(["health", *sys.argv[1:]])
"""


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        (["--log-level", "debug"], ["debug", "info", "warning"]),
        ([], ["info", "warning"]),
        (["--log-level", "error"], []),
    ],
)
def test_a_service_logs_by_its_level_and_a_crash_keeps_its_cause(flags, logged):
    result = subprocess.run([sys.executable, "-c", CRASH, *flags], capture_output=True, text=True)
    *lines, last = result.stderr.splitlines()
    *before, crash = map(json.loads, lines)
    assert [one["event"] for one in before] == [*(f"a line of {n}" for n in logged), "ready"]
    assert crash["event"] == "crashed" and "KeyError: 'the first cause'" in crash["exception"]
    assert (result.returncode, last) == (1, "Error: crashed on RuntimeError('the second')")


def test_every_service_has_a_log_level(invoke):
    for name in ("node-agent", "health", "allocator", "dashboard"):
        assert "GPUBUS_LOG_LEVEL" in invoke(name, "--help").stdout


def test_tables_fit_a_terminal(gpubus):
    shown = in_terminal(gpubus, "plan", "--fleet", FLEET, PODS, env={"NO_COLOR": "1"})
    assert max(map(len, shown.splitlines())) <= 80 and "\x1b" not in shown
    assert "(24576 MiB)" in shown


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_on_a_terminal_only(monkeypatch, capsys, terminal):
    seconds = iter(range(100))
    monkeypatch.setattr(render, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert list(render.with_progress("ab", "Pods", 2)) == ["a", "b"]
    wiped = f"\rPods: 0 of 2\rPods: 1 of 2\r{' ' * 12}\r"
    assert capsys.readouterr().err == (wiped if terminal else "")
