"""`gpubus scan`: the Xids in a saved kernel log, explained."""

import io
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from gpubus.base.errors import UserError
from gpubus.base.settings import Output, Settings, about
from gpubus.xids import FELL_OFF_THE_BUS, Action, meaning
from gpubus_cli.output.render import note, print_json, print_table
from gpubus_health.policy import ADVICE, GRAVE, Policy, XidActions
from gpubus_node_agent.kernel_log import parser
from gpubus_node_agent.kernel_log.parser import Entry

_CHUNK_CHARACTERS = 2**20
# Read as text, these would seem to hold no Xid.
_NOT_TEXT = {
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"PK\x03\x04"): (
        "is compressed; unpack it, as in `zcat LOG | gpubus scan -`"
    ),
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`",
    (b"LPKSHHRH",): "is a binary journal; use `journalctl -k --file LOG | gpubus scan -`",
    (b'{"', b'{ "', b'{\n\t"'): "is JSON; save journalctl's output without -o json",
}


class ScanSettings(Settings, frozen=True, kw_only=True):
    log: Annotated[Path, about("A file, or - for standard input.", positional="[LOG]")] = Path("-")
    xid_actions: XidActions = ()
    output: Output = "table"


class Finding(Struct, gc=False):
    line: int
    pci: str
    gpu: str | None  # the UUID, where the log gives it
    xid: int
    gi: int | None
    ci: int | None
    action: Action
    description: str
    pid: int | None
    process: str | None
    text: str


class SwitchError(Struct, gc=False):
    line: int
    pci: str
    sxid: int
    fatal: bool
    text: str


def scan(settings: ScanSettings) -> None:
    """Explain the Xids in saved dmesg, journalctl or syslog output.

    LOG is a file; with - or none, standard input is read.
    """
    policy = Policy.read(settings.xid_actions, os.environ)
    try:
        findings, switch_errors = _explain(_entries(settings.log), policy)
    except OSError as error:
        raise UserError(f"{settings.log}: {error.strerror}") from error
    if settings.output == "json":
        print_json({"events": findings, "switch_errors": switch_errors})
    else:
        _print_summary(findings, switch_errors)


def _entries(path: Path) -> Iterator[tuple[int, Entry]]:
    with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:  # noqa: PTH123
        for signatures, problem in _NOT_TEXT.items():
            if file.peek(8).startswith(signatures):
                raise UserError(f"{path} {problem}")
        if not file.peek(1):
            note("The log is empty. Reading the kernel log often needs root.")
        text = io.TextIOWrapper(file, "utf-8-sig", "replace")
        line = 1
        while chunk := text.read(_CHUNK_CHARACTERS) + text.readline():
            if "NVRM: The NVIDIA GPU" in chunk[-parser.MAX_RECORD_LENGTH :]:
                chunk += text.readline() + text.readline()  # That record has three lines.
            chunk = chunk.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a ticket or a chat
            counted = 0
            for offset, entry in parser.scan(chunk):
                line += chunk.count("\n", counted, offset)
                counted = offset
                yield line, entry
            line += chunk.count("\n", counted)


def _explain(
    entries: Iterator[tuple[int, Entry]], policy: Policy
) -> tuple[list[Finding], list[SwitchError]]:
    findings, switch_errors = [], []
    uuids: dict[str, str] = {}
    fallen: dict[str, str] = {}  # by PCI address, the kind of entry that said so first
    for line, entry in entries:
        pci, xid, text = entry.pci, entry.code, entry.text
        if entry.kind == "uuid":
            uuids[pci] = text
        elif entry.kind == "driver_loaded":
            fallen.clear()
        elif entry.kind == "sxid":
            switch_errors.append(SwitchError(line, pci, xid, entry.fatal, text))
        elif entry.kind not in ("xid", "fallen_off_bus"):
            continue
        elif xid == FELL_OFF_THE_BUS and fallen.setdefault(pci, entry.kind) != entry.kind:
            continue  # The driver logs one such loss both with its number and without.
        else:
            verdict = policy.action(xid, text), meaning(xid).description
            where = pci, uuids.get(pci), xid, entry.gi, entry.ci
            findings.append(Finding(line, *where, *verdict, entry.pid, entry.process, text))
    return findings, switch_errors


def _print_summary(findings: list[Finding], switch_errors: list[SwitchError]) -> None:
    alike: dict[tuple[object, ...], list[Finding]] = {}
    for found in findings:
        alike.setdefault((found.pci, found.gi, found.ci, found.xid, found.action), []).append(found)
    rows = [
        (_place(first), first.xid, len(same), first.line, first.description, ADVICE[first.action])
        for same in sorted(alike.values(), key=lambda same: same[0].action not in GRAVE)
        for first in same[:1]
    ]
    if rows:
        headers = "GPU", "XID", "TIMES", "FIRST LINE", "MEANING", "WHAT TO DO"
        print_table(headers, rows)
    else:
        print("The kernel's records in this log hold no Xid.")
    for (pci, sxid, fatal), n in Counter((e.pci, e.sxid, e.fatal) for e in switch_errors).items():
        print(f"NVSwitch {pci}: SXid {sxid}, {'fatal' if fatal else 'not fatal'}, seen {n}x.")


def _place(found: Finding) -> str:
    ids = (("GI", found.gi), ("CI", found.ci))
    return " ".join([found.pci, *(f"{name} {n}" for name, n in ids if n is not None)])
