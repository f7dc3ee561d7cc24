"""The kernel log parser, on lines written for these tests."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubus_node_agent.kernel_log.parser import Entry, parse_kmsg
from gpubus_node_agent.kernel_log.saved.finder import MessageFinder

XID = "NVRM: Xid (PCI:0000:3b:00): 62, halted"
FALLEN = Entry("fallen_off_bus", "0000:3b:00", 79, text="GPU has fallen off the bus.")
PROBE_FAILURE = (
    "NVRM: The NVIDIA GPU 0000:3b:00.0",
    "NVRM: (PCI ID: 10de:20b5) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)


def entries(text):
    return [found.entry for _, found in MessageFinder().feed(text, last=True) if found.entry]


def xid(code, text, pci="0000:3b:00", **fields):
    return Entry("xid", pci, code, text=text, **fields)


@pytest.mark.parametrize(
    ("message", "entry"),
    [
        ("NVRM: Xid (0000:3b:00): 32, Channel ID 7", xid(32, "Channel ID 7")),
        ("NVRM: Xid (PCI:00000000:3B:00.0): 62, halted", xid(62, "halted")),
        ("NVRM: Xid (PCI:000f:3b:00): 62, halted", xid(62, "halted", "000f:3b:00")),
        ("NVRM: Xid (PCI:0000:3b:00): 43, pid=77, Ch 01", xid(43, "Ch 01", pid=77)),
        (
            "NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=a::b [c], Ch 01, intr 0",
            xid(31, "Ch 01, intr 0", pid=77, process="a::b [c]"),
        ),
        (
            "NVRM: Xid (PCI:0000:3b:00): 120, pid='<unknown>', name=<unknown>, GSP fell",
            xid(120, "GSP fell"),
        ),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:09): 95, LTC", xid(95, "LTC", gi=9)),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:00 GPU-CI:10): 13, ESR", xid(13, "ESR", gi=0, ci=10)),
        (
            "NVRM: Xid (PCI:0000:3b:00): 45, Ch 02 caused by previous Xid 79",
            xid(45, "Ch 02 caused by previous Xid 79"),
        ),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", FALLEN),
        ("NVRM: GPU at 0000:3b:00.0 has fallen off the bus.", FALLEN),
        ("\n       ".join(PROBE_FAILURE), FALLEN),
        ("\\x0a".join(PROBE_FAILURE), FALLEN),
        ("#012".join(PROBE_FAILURE), FALLEN),
        ("NVRM: GPU at PCI:0000:3b:00: GPU-12ab-9", Entry("uuid", "0000:3b:00", text="GPU-12ab-9")),
        (
            "nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, Link 3 egress",
            Entry("sxid", "0000:c4:00", 12028, text="Non-fatal, Link 3 egress", link=3),
        ),
        ("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64", Entry("driver_loaded")),
        ("NVRM: Xid (PCI:0000:3b:00): ", None),
        ("NVRM: Xid (PCI:0000:3b:00): 7", None),  # cut short: it may have been 79
        (f"{PROBE_FAILURE[0]} (PCI ID: 10de:0f00) installed in this system is not supported", None),
    ],
)
def test_each_message(message, entry):
    assert entries(f"[   12.500000] {message}\n") == ([entry] if entry else [])
    if "\n" not in message:
        assert parse_kmsg(f"4,812,99000,-;{message}") == (812, entry)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "    ",
        "[81234.000120] ",
        "[81234.000120] [  T4120] ",
        "[Fri Jan  8 09:00:01 2027] ",
        "<4>[81234.000120] ",
        "kern  :warn  : [81234.000120] ",
        "2027-01-08T09:00:01,000120+00:00 ",
        "\x1b[32m[81234.000120] \x1b[0m\x1b[33m",
        "Jan 08 09:00:01 gpu-7 kernel: ",
        "Jan  8 09:00:01 gpu-7 kernel: [81234.000120] ",
        "2027-01-08T09:00:01+00:00 gpu-7.example.com kernel: ",
        "Fri 2027-01-08 09:00:01 UTC gpu-7 kernel: ",
        "[81234.000120] gpu-7 kernel: ",
        "/var/log/kern.log:Jan  8 09:00:01 gpu-7 kernel: ",
        "3,4411,81234000120,-,caller=T12;",
        "[Jan 8 09:00] ",
        "[  +0.000120] ",
        "[81234.000120 <    0.000020>] ",
        "1799398801.000120 gpu-7 kernel: ",
        "Jan  8 09:00:01 gpu-7 kern.warn kernel: [81234.000120] ",
        "Jan  8 09:00:01 gpu-7 kernel[0]: ",
        "Jan  8 09:00:01 gpu-7 kernel: warning: ",
        "Jan  8 09:00:01 gpu-7 collect.sh[812]: [81234.000120] ",
        '<3>1 2027-01-08T09:00:01Z gpu-7 kernel - - [meta sequenceId="4"] ',
        "<134>Jan  8 09:00:01 gpu-7 kernel: ",
        "10.5.0.2: kern:     err: [2027-01-08T09:00:01.000120Z]: ",
        "gpu-7: [81234.000120] ",  # pdsh
        "gpu-7: ",
        "> > [81234.000120] ",
        "- `",
        "+[81234.000120] ",
        "  4411\t[81234.000120] ",  # cat -n
        "kern.log.1:4411:Jan  8 09:00:01 gpu-7 kernel: ",
        "[pod/debug-x7/shell] 2027-01-08T09:00:01.000120Z ",
        "2027-01-08T09:00:01.000120Z stdout F [81234.000120] ",
        "W0108 09:00:01.000120       1 log_monitor.go:160] Message:",
        "    MESSAGE=",
        "ESC[32m[81234.000120] ESC[0m",
        "| 09:00 | gpu-7 | ",
        "x" * 5000 + " ",
    ],
)
def test_each_prefix(prefix):
    assert entries(f"other\n{prefix}{XID}\n{prefix}more") == [xid(62, "halted")]


def test_dmesg_colours_the_drivers_name():
    coloured = "\x1b[32m[ 1.5] \x1b[0m\x1b[33m" + XID.replace("NVRM: ", "NVRM\x1b[0m: ", 1)
    assert entries(coloured) == [xid(62, "halted")]


@pytest.mark.parametrize(
    "line",
    [
        f"12,4411,81234000120,-;{XID}",  # written to /dev/kmsg by a process
        f"<12>[81234.000120] {XID}",
        f"user  :warn  : [81234.000120] {XID}",
        f"Jan 08 09:00:01 gpu-7 python[812]: {XID}",
        f"Jan 08 09:00:01 gpu-7 python[812]: kernel: {XID}",
        f"Jan 08 09:00:01 gpu-7 notkernel: {XID}",
        f"Jan 08 09:00:01 gpu-7 kernel: audit: comm={XID}",
        f"[81234.000120] Out of memory: Killed process 812 ({XID})",
        f"4,4411,81234000120,-;traps: {XID}",
    ],
)
def test_only_the_kernels_own_records_count(line):
    assert entries(line) == []
    assert (parse_kmsg(line) or (0, None))[1] is None


@pytest.mark.parametrize("separator", ["", ", ", "\\x0a", "\n            ", "\n   [ 2.000000] "])
@pytest.mark.parametrize("forged", [XID, "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."])
def test_a_process_name_cannot_forge_a_record(separator, forged):
    line = f"NVRM: Xid (PCI:0000:1a:00): 13, pid=5, name=x{separator}{forged}, ESR"
    assert [(e.pci, e.code) for e in entries(f"[ 1.000000] {line}")] == [("0000:1a:00", 13)]
    assert parse_kmsg(f"4,1,1,-;{line}")[1].code == 13


FRAGMENTS = st.sampled_from(
    [
        XID,
        *PROBE_FAILURE,
        "NVRM: ",
        "Xid (PCI:0000:3b:00",
        " GPU-I:",
        "): ",
        "9" * 5000,
        "7",
        ", ",
        "pid=",
        "name=",
        "kernel: ",
        "[",
        "]",
        ":",
        " ",
        "\n",
        "\x1b[",
        "\x00",
        "٣",
        "4,1,2,-;",
        "NVRM: Xid (PCI:0000:3b:00): 149, NETIR Fatal",
        "NVRM: Xid (PCI:0000:3b:00): 154, ",
        "SXid (PCI:0000:c4:00.0): 1, ",
        "nvidia 0000:3b:00.0: AER",
        "NV\nRM:",
        "MESSAGE=",
        "message repeated 2 times: [",
        '"',
        "\\",
        "\\n",
        "\\ud800",
        "&#",
        "&#10;",
        "> ",
        "\r",
    ]
)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(FRAGMENTS | st.text(max_size=4), max_size=25).map("".join))
def test_any_text_parses_and_spoils_no_later_line(text):
    parse_kmsg(text)
    found = entries(f"{text}\n{XID}")
    assert found[-1] == xid(62, "halted")
    assert len(found) <= text.count("NVRM") + text.count("Xid") + 1


@pytest.mark.parametrize(
    "unit",
    [
        "NVRM: ",
        "[",
        "[] ",
        "kernel: ",
        "a:",
        " ",
        PROBE_FAILURE[0],
        "NVRM: Xid (PCI:0:",
        "name=,",
        '"',
        "<a ",
    ],
)
def test_time_is_linear(unit):
    """Anything quadratic in this much text would run into the suite's time limit."""
    size = 500_000
    short_lines = (unit * (390 // len(unit)) + "!NVRM: \n") * 300
    long_line = unit * (size // len(unit))
    for text in (long_line + XID[:20], XID[:32] + long_line, short_lines):
        assert entries(text + "\n" + XID)[-1] == xid(62, "halted")
