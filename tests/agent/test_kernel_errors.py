"""Faults without an Xid, as the agent reads them from a file in the format of /dev/kmsg."""

import pytest

from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.kernel_log.reader import LogReader

CARD, SWITCH = "0000:3b:00", "0000:c6:00"
NO_HANDLER = f"nvidia {CARD}.0: AER: can't recover (no error_detected callback)"
BUS_ERROR = f"nvidia {CARD}.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible"
PORT_FAILED = "pcieport 0000:3a:02.0: AER: device recovery failed"
PORT_RECOVERED = "pcieport 0000:3a:02.0: AER: device recovery successful"
NO_START = f"NVRM: GPU {CARD}.0: RmInitAdapter failed! (0x62:0x40:1860)"
SEVERE = "Severity 1 Engine instance 07 Sub-engine instance 00"
DATA = "Data {0x00000002, 0x00000000}"


def sxid(code, text, switch=SWITCH):
    return f"nvidia-nvswitch3: SXid (PCI:{switch}.0): {code}, {text}"


@pytest.fixture
def read(tmp_path):
    def read(*messages, priority=3, after=-1):
        records = (f"{priority},{n},5000,-;{message}\n" for n, message in enumerate(messages))
        (tmp_path / "kmsg").write_text("".join(records))
        reader = LogReader(tmp_path / "kmsg")
        reader.position = after
        return [entry for _, entry in reader.entries()]

    return read


@pytest.mark.parametrize(
    ("messages", "failures"),
    [
        ([NO_HANDLER, PORT_FAILED], 1),
        ([BUS_ERROR, NO_HANDLER, NO_HANDLER.replace("nvidia", "snd_hda_intel"), PORT_FAILED], 1),
        ([NO_HANDLER.replace("can't", "Can't")], 1),
        ([BUS_ERROR, PORT_FAILED], 1),
        ([BUS_ERROR, PORT_RECOVERED, PORT_FAILED], 0),
        ([BUS_ERROR.replace("Uncorrectable (Fatal)", "Correctable"), PORT_FAILED], 0),
        (["mlx5_core 0000:17:00.0: AER: can't recover (no error_detected callback)"], 0),
    ],
)
def test_failed_pcie_recovery_names_the_card_once(read, messages, failures):
    assert [(e.kind, e.pci) for e in read(*messages)] == [("pcie_failed", CARD)] * failures


def test_a_card_that_does_not_start(read):
    second = f"NVRM: GPU {CARD}.0: rm_init_adapter failed, device minor number 2"
    text = "RmInitAdapter failed! (0x62:0x40:1860)"
    assert read(NO_START, second) == [Entry("init_failed", CARD, text=text)]


@pytest.mark.parametrize(
    ("code", "texts", "errors"),
    [
        (24007, ["Fatal, Link 07 sourcetrack timeout (First)", SEVERE, DATA], [(True, 7)]),
        (24007, ["Fatal, Link 07 a", SEVERE, "Fatal, Link 08 a", SEVERE], [(True, 7), (True, 8)]),
        (22013, ["Non-fatal, Link 32 Minion", SEVERE.replace("1", "0"), DATA], [(False, 32)]),
        (11012, ["Correctable, Link 00 ingress ECC"], [(False, 0)]),
        (10003, ["Fatal, unhandled interrupt in f(12)", SEVERE], [(True, None)]),
        (23001, ["Fatal, Link 09 egress"], [(True, None)]),  # stops the fabric, whatever its port
        (10004, ["NVSWITCH Temperature 102C"], [(False, None)]),
        (26006, [SEVERE, DATA], [(True, None)]),
    ],
)
def test_an_sxid_is_one_entry_with_its_severity_and_port(read, code, texts, errors):
    found = read(*(sxid(code, text) for text in texts))
    assert [(e.fatal, e.link) for e in found] == errors
    assert {(e.kind, e.pci, e.code) for e in found} == {("sxid", SWITCH, code)}


def test_the_lines_of_two_switches_may_interleave(read):
    first, other = "Fatal, Link 07 a", "0000:c7:00"
    lines = sxid(24007, first), sxid(20034, first, other), sxid(24007, SEVERE)
    assert [e.pci for e in read(*lines, sxid(20034, SEVERE, other))] == [SWITCH, other]


def test_a_restart_in_the_middle_of_an_error_neither_repeats_nor_loses_it(read):
    assert read(sxid(24007, "Fatal, Link 07 a"), sxid(24007, SEVERE), after=0) == []
    assert [e.kind for e in read(BUS_ERROR, PORT_FAILED, after=0)] == ["pcie_failed"]


@pytest.mark.parametrize("fault", [NO_HANDLER, NO_START, sxid(22003, "Fatal, Minion Halt")])
def test_no_process_can_forge_one(read, fault):
    assert len(read(fault)) == 1
    assert read(fault, priority=11) == []  # The kernel gives what a process writes a facility.
    # A crash report starts with the process's name, of which the kernel keeps 15 bytes.
    assert read(f"{fault[:15]}[77]: segfault at 0 in {fault}") == []
    for separator in ("", ", ", "\\x0a"):
        named = f"NVRM: Xid (PCI:0000:1a:00): 13, pid=5, name=x{separator}{fault}, ESR"
        assert [(e.kind, e.code) for e in read(named)] == [("xid", 13)]
