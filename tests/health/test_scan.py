"""`gpubus scan`."""

import gzip
import subprocess
from pathlib import Path

import pytest

from gpubus.base.errors import UserError
from gpubus_cli.commands import scan
from gpubus_node_agent.kernel_log.saved import file

LOG = """\
[    5.100000] usb 1-1: new device
[  900.000001] NVRM: GPU at PCI:0000:3b:00: GPU-77aa
[  900.000002] NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 13, pid=41, name=train, ESR
[  901.000000] NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 13, pid=41, name=train, ESR
[  950.000000] NVRM: Xid (PCI:0000:86:00): 79, GPU has fallen off the bus.
[  950.000001] NVRM: GPU 0000:86:00.0: GPU has fallen off the bus.
[  960.000000] NVRM: The NVIDIA GPU 0000:af:00.0
               NVRM: (PCI ID: 10de:20b5) installed in this system has
               NVRM: fallen off the bus and is not responding to commands.
[  970.000000] nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 23001, Fatal, Link 9 egress
[  980.000000] NVRM: Xid (PCI:0000:1a:00): 154, action changed from 0x0 (None) to 0x2 (Reboot)
"""
EVENTS = [
    (3, "0000:3b:00", 13, 3, 0, "restart_app"),
    (4, "0000:3b:00", 13, 3, 0, "restart_app"),
    (5, "0000:86:00", 79, None, None, "reboot_node"),
    (7, "0000:af:00", 79, None, None, "reboot_node"),
    (11, "0000:1a:00", 154, None, None, "reboot_node"),
]


def rows(result):
    keys = "line", "pci", "xid", "gi", "ci", "action"
    return [tuple(event[key] for key in keys) for event in result["events"]]


def test_a_file_as_windows_saves_it_and_standard_input(gpubus, tmp_path):
    pasted = LOG.replace("): 79", "):\N{NO-BREAK SPACE}79")
    (tmp_path / "dmesg.txt").write_text(pasted, encoding="utf-8-sig", newline="\r\n")
    result = gpubus.json("scan", tmp_path / "dmesg.txt")
    assert rows(result) == EVENTS
    assert result["events"][0].items() >= {"gpu": "GPU-77aa", "process": "train"}.items()
    assert [(error["sxid"], error["fatal"]) for error in result["switch_errors"]] == [(23001, True)]
    assert gpubus.json("scan", "-", stdin=LOG) == result


def test_the_table_counts_repeats_and_puts_grave_faults_first(gpubus):
    lines = gpubus.run("scan", stdin=LOG, env={"COLUMNS": 200}).stdout.splitlines()
    assert "0000:86:00" in lines[1] and "reboot the node" in lines[1]
    assert lines[4].split()[:8] == ["0000:3b:00", "GI", "3", "CI", "0", "13", "2", "3"]


@pytest.mark.parametrize("size", [1, 333, 4100, 9000])
def test_where_the_reads_end_changes_nothing(tmp_path, monkeypatch, capsys, size):
    (tmp_path / "log").write_text(LOG * 30)
    settings = scan.ScanSettings(log=tmp_path / "log", output="json")
    scan.scan(settings)
    whole = capsys.readouterr().out
    monkeypatch.setattr(file, "_BLOCK_BYTES", size)
    scan.scan(settings)
    assert capsys.readouterr().out == whole != ""


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gzip.compress(LOG.encode()), "zcat"),
        (b"\x89PNG\r\n", "a picture"),
        (bytes(range(256)) * 4, "is not text"),
        (None, "No such file"),
    ],
    ids=["gzip", "screenshot", "binary", "missing"],
)
def test_what_cannot_be_read_never_passes_for_a_clean_log(gpubus, tmp_path, content, problem):
    if content:
        (tmp_path / "log").write_bytes(content)
    result = gpubus.run("scan", tmp_path / "log", check=False)
    assert result.returncode == 1 and problem in result.stderr


@pytest.fixture
def table(tmp_path, capsys):
    def table(*lines):
        (tmp_path / "log").write_text("".join(f"[ 7.000000] {line}\n" for line in lines))
        scan.scan(scan.ScanSettings(log=tmp_path / "log"))
        return capsys.readouterr().out

    return table


def xid(code, text, card="3b"):
    return f"NVRM: Xid (PCI:0000:{card}:00): {code}, {text}"


@pytest.mark.parametrize(
    ("fault", "meaning"),
    [
        ("nvidia 0000:3b:00.0: AER: can't recover (no callback)", "failed PCIe error recovery"),
        ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)", "cannot start"),
        (xid(79, "GPU has fallen off the bus."), "fell off"),
    ],
)
def test_a_failed_card_gets_no_mild_advice(table, fault, meaning):
    lines = table(xid(31, "MMU"), fault, xid(43, "Ch 1"), xid(31, "MMU", card="5c")).splitlines()
    assert meaning in lines[1] and "0000:3b:00" in lines[1] and "reboot the node" in lines[1]
    assert ["graver fault" in line for line in lines[2:]] == [True, True, False]
    assert "Restart the application" in lines[4]


def test_an_sxid_counts_once_and_a_fatal_one_has_advice(table):
    texts = (
        "24007, Fatal, Link 07 timeout",
        "24007, Severity 1 Engine instance 07 Sub-engine instance 00",
        "24007, Data {0x00000002, 0x00000000}",
        "22011, Fatal, Minion Exterr",
        "22013, Non-fatal, Link 32 Minion",
    )
    printed = table(*(f"nvidia-nvswitch0: SXid (PCI:0000:c6:00.0): {text}" for text in texts))
    assert [line.removeprefix("NVSwitch 0000:c6:00") for line in printed.splitlines()] == [
        " port 7: SXid 24007, fatal, seen 1x. Drain and reset the GPUs behind that port.",
        ": SXid 22011, fatal, seen 1x. Drain and reboot the node.",
        " port 32: SXid 22013, not fatal, seen 1x.",
    ]


def test_a_request_that_the_driver_withdrew(table):
    asks = xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
    ends = xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")
    assert "withdrew this on line 2" in table(asks, ends) and "Drain" not in table(asks, ends)
    assert "Drain and reset" in table(asks, ends, asks)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("NVRM: Xid (PCI:0000:3b:00): 7", "not understood"),
        ("NVRM: words of a future driver", "not understood"),
        (xid(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 01 (0x02>"), "cut before its verdict"),
        (f"audit: comm={xid(79, 'gone')}", "not written by the kernel"),
        ("nvidia 0000:3b:00.0: PCIe Bus Error: severity=Uncorrected (Fatal)", "outcome is missing"),
    ],
)
def test_a_log_with_an_unread_line_is_not_called_clean(table, line, why):
    printed = table("NVRM: loading NVIDIA UNIX Open Kernel Module", line)
    assert "1 driver line could not be read" in printed and why in printed
    assert "no Xid" not in printed and "Drain" not in printed


def test_only_a_log_with_the_drivers_lines_is_clean(table):
    assert "hold no Xid" in table("NVRM: loading NVIDIA UNIX Open Kernel Module")
    assert "says nothing about GPUs" in table("usb 1-1: new device")
    assert "says nothing about GPUs" in table()


def test_json_counts_every_unread_line_and_shows_the_first(gpubus):
    result = gpubus.json("scan", stdin="NVRM: chatter\n" * 30 + xid(154, "GPU recovery ac>"))
    assert (result["events"], result["driver_lines"], result["unread_lines"]) == ([], 31, 31)
    assert [unread["line"] for unread in result["unread"]] == [*range(1, 21), 31]


def test_an_endless_line_is_refused():
    with pytest.raises(UserError, match="a line is over the limit of 64 MiB"):
        list(file.read_log(Path("/dev/zero")))


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("y", "limit of 2 MiB"),
        (xid(13, "ESR"), "limit of 1,000 lines"),
        ("nvidia", "limit of 1,000 lines"),
    ],
)
def test_an_endless_pipe_is_refused_but_a_file_may_be_longer(tmp_path, monkeypatch, line, limit):
    monkeypatch.setattr(file, "MAX_PIPED_BYTES", 2 * 2**20)
    monkeypatch.setattr(file, "MAX_PIPED_GPU_LINES", 1000)
    with (
        subprocess.Popen(["yes", line], stdout=subprocess.PIPE) as yes,
        pytest.raises(UserError, match=limit),
    ):
        list(file.read_log(Path(f"/dev/fd/{yes.stdout.fileno()}")))
    (tmp_path / "log").write_text("y\n" * 2**21 + f"{xid(13, 'ESR')}\n" * 1001)
    assert len(list(file.read_log(tmp_path / "log"))) == 1001
