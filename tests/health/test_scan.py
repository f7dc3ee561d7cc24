"""`gpubus scan`."""

import gzip

import pytest

from gpubus_cli.commands import scan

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


@pytest.mark.parametrize("size", [1, 50, 333, 480])
def test_where_the_reads_end_changes_nothing(tmp_path, monkeypatch, capsys, size):
    (tmp_path / "log").write_text(LOG)
    settings = scan.ScanSettings(log=tmp_path / "log", output="json")
    scan.scan(settings)
    whole = capsys.readouterr().out
    monkeypatch.setattr(scan, "_CHUNK_CHARACTERS", size)
    scan.scan(settings)
    assert capsys.readouterr().out == whole != ""


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gzip.compress(LOG.encode()), "zcat"),
        (LOG.encode("utf-16"), "UTF-16"),
        (None, "No such file"),
    ],
    ids=["gzip", "utf-16", "missing"],
)
def test_what_cannot_be_read_never_passes_for_a_clean_log(gpubus, tmp_path, content, problem):
    if content:
        (tmp_path / "log").write_bytes(content)
    result = gpubus.run("scan", tmp_path / "log", check=False)
    assert result.returncode == 1 and problem in result.stderr
