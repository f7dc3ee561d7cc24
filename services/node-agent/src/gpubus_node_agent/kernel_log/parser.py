"""Reads one message of the kernel about an NVIDIA card or switch. No I/O.

Every pattern is anchored and looks at a bounded stretch of text, so time is linear in the input.
"""

import re
from typing import Literal

from msgspec import Struct

from gpubus.protocol.agent import MAX_TEXT_LENGTH
from gpubus.xids import ALWAYS_FATAL_SXIDS, FELL_OFF_THE_BUS

MAX_RECORD_LENGTH = 1024  # The kernel cuts its own records there.
_MAX_PREFIX_LENGTH = 400
_MAX_NAME_LENGTH = 100

Kind = Literal[
    "xid",
    "fallen_off_bus",  # an Xid 79 that was logged without its number
    "sxid",
    "pcie_failed",  # the kernel could not recover the card from a PCIe error
    "init_failed",  # the card is on the bus, but the driver could not start it
    "uuid",  # has the UUID as its text
    "driver_loaded",
    # These mean something only with the messages before them, and end in `ErrorAssembler`.
    "sxid_detail",
    "pcie_error",
    "port_recovered",
    "port_failed",
]


class Entry(Struct, frozen=True, gc=False):
    """What one message of the kernel says about a card or an NVSwitch."""

    kind: Kind
    pci: str = ""
    code: int = 0
    gi: int | None = None
    ci: int | None = None
    pid: int | None = None
    process: str | None = None
    text: str = ""
    fatal: bool = False  # of an SXid
    link: int | None = None  # the switch's port, if an SXid is confined to one


_PCI = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_PCI}(?: GPU-I:(\d{{1,9}})(?: GPU-CI:(\d{{1,9}}))?)?\): (\d{{1,9}}),"
    r"(?: pid=(?:(\d{1,10})|'<unknown>'),"
    rf"(?: name=(.{{0,{_MAX_NAME_LENGTH}}}?),(?= |$))?)? ?(.*)",
    re.ASCII | re.MULTILINE,
)
_FALLEN = re.compile(
    rf"NVRM: GPU (?:at )?{_PCI}(?:: GPU)? has fallen off the bus"
    rf"|NVRM: The NVIDIA GPU {_PCI}(?s:.){{0,200}}?installed in this system has"
    r"(?s:.){0,200}?fallen off the bus"
)
_UUID = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}: (GPU-[\w-]{{1,90}})", re.ASCII)
_SXID = re.compile(rf"nvidia-nvswitch\d+: SXid \(PCI:{_PCI}\): (\d{{1,9}}), (.*)", re.ASCII)
_SXID_SEVERITY = re.compile(r"(Fatal|Non-fatal|Correctable),(?: Link (\d{1,3}) )?", re.ASCII)
_SXID_DETAIL = re.compile(r"Severity (\d) |Data \{")
_INIT_FAILED = re.compile(rf"NVRM: GPU {_PCI}: (RmInitAdapter failed!.*)")
# The kernel's PCIe error recovery (AER) starts each message with a device's driver and address.
_CARD_PCIE = re.compile(
    rf"nvidia {_PCI}: ((?:AER: )?(?:([Cc]an't recover)|PCIe Bus Error: severity=Uncorrect).*)"
)
_PORT_PCIE = re.compile(rf"pcieport {_PCI}: (AER: [Dd]evice recovery (?:(failed)|successful))")
_LOADED = "NVRM: loading NVIDIA UNIX"

# A priority from 8 up has a facility other than the kernel's: a process wrote it.
_KMSG = re.compile(r"(\d{1,9}),(\d{1,18}),\d+[^;]*;", re.ASCII)


def parse_message(message: str) -> Entry | None:
    """`message` starts where the kernel's own text does. Nothing later in it starts an entry."""
    message = message[:MAX_RECORD_LENGTH]
    if match := _XID.match(message):
        pci, gi, ci, code, pid, name, text = match.groups()
        return Entry(
            "xid",
            _address(pci),
            int(code),
            int(gi) if gi else None,
            int(ci) if ci else None,
            int(pid) if pid else None,
            None if name == "<unknown>" else name,
            _text(text),
        )
    if match := _FALLEN.match(message):
        pci = _address(match[1] or match[2])
        return Entry("fallen_off_bus", pci, FELL_OFF_THE_BUS, text="GPU has fallen off the bus.")
    if match := _UUID.match(message):
        return Entry("uuid", _address(match[1]), text=match[2])
    if match := _SXID.match(message):
        return _switch_entry(_address(match[1]), int(match[2]), _text(match[3]))
    if match := _INIT_FAILED.match(message):
        return Entry("init_failed", _address(match[1]), text=_text(match[2]))
    if match := _CARD_PCIE.match(message):
        kind: Kind = "pcie_failed" if match[3] else "pcie_error"
        return Entry(kind, _address(match[1]), text=_text(match[2]))
    if match := _PORT_PCIE.match(message):
        kind = "port_failed" if match[3] else "port_recovered"
        return Entry(kind, _address(match[1]), text=match[2])
    return Entry("driver_loaded") if message.startswith(_LOADED) else None


def _switch_entry(pci: str, sxid: int, text: str) -> Entry:
    if detail := _SXID_DETAIL.match(text):
        return Entry("sxid_detail", pci, sxid, text=text, fatal=detail[1] == "1")
    everywhere = sxid in ALWAYS_FATAL_SXIDS
    stated = _SXID_SEVERITY.match(text)
    fatal = stated[1] == "Fatal" if stated else everywhere
    link = int(stated[2]) if stated and stated[2] and not everywhere else None
    return Entry("sxid", pci, sxid, text=text, fatal=fatal, link=link)


def parse_kmsg(record: str) -> tuple[int, Entry | None] | None:
    """A record of /dev/kmsg: its sequence number and entry. None if it is in another format."""
    header = _KMSG.match(record, 0, _MAX_PREFIX_LENGTH)
    if header is None:
        return None
    return int(header[2]), parse_message(record[header.end() :]) if int(header[1]) < 8 else None


def _text(words: str) -> str:
    return words.rstrip()[:MAX_TEXT_LENGTH]


def _address(pci: str) -> str:
    domain, _, rest = pci.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
