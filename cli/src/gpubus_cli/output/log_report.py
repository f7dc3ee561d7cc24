"""What `gpubus scan` found in a log: the shape of its JSON, and its table."""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct

from gpubus.xids import RECOVERY_ACTION_CHANGED, Action
from gpubus_cli.output.render import counted, heading, print_table
from gpubus_health.policy import ADVICE, GRAVE, stated_recovery_action

MAX_UNREAD_SHOWN = 20  # for each problem, so that chatter cannot hide a cut line
_MAX_UNREAD_LENGTH = 200


class Finding(Struct, gc=False, omit_defaults=True):
    """An Xid."""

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
    times: int = 1


class CardFault(Struct, gc=False, omit_defaults=True):
    """A fault that has no Xid."""

    line: int
    pci: str
    gpu: str | None
    kind: str
    action: Action
    description: str
    text: str
    times: int = 1


class SwitchError(Struct, gc=False, omit_defaults=True):
    """An SXid."""

    line: int
    pci: str
    sxid: int
    fatal: bool
    text: str
    link: int | None = None
    times: int = 1


class UnreadLine(Struct, gc=False):
    line: int
    problem: str
    text: str


class LogReport(Struct):
    """A log is clean only if it has lines of the driver, and all were read."""

    events: list[Finding] = []
    switch_errors: list[SwitchError] = []
    card_faults: list[CardFault] = []
    driver_lines: int = 0
    unread_lines: int = 0
    unread: list[UnreadLine] = []  # the first few of them

    def add_unread(self, line: int, problem: str, text: str) -> None:
        self.unread_lines += 1
        if [shown.problem for shown in self.unread].count(problem) < MAX_UNREAD_SHOWN:
            self.unread.append(UnreadLine(line, problem, text[:_MAX_UNREAD_LENGTH]))


class _Row(NamedTuple):
    """What the faults on one row of the table have in common."""

    pci: str
    gi: int | None
    ci: int | None
    xid: int | None
    action: Action
    description: str


def print_log_report(report: LogReport) -> None:
    if report.events or report.card_faults:
        headers = "GPU", "XID", "TIMES", "FIRST LINE", "MEANING", "WHAT TO DO"
        print_table(headers, _rows(report))
    elif not (report.switch_errors or report.unread_lines):
        print(
            "The kernel's records in this log hold no Xid."
            if report.driver_lines
            else "This holds no line of NVIDIA's driver, so it says nothing about GPUs."
        )
    switch_errors: Counter[tuple[str, int, bool, int | None]] = Counter()
    for error in report.switch_errors:
        switch_errors[error.pci, error.sxid, error.fatal, error.link] += error.times
    for (pci, sxid, fatal, link), times in switch_errors.items():
        severity, port = "fatal" if fatal else "not fatal", "" if link is None else f" port {link}"
        advice = "Drain and reset the GPUs behind that port." if port else ADVICE["reboot_node"]
        seen = f"NVSwitch {pci}{port}: SXid {sxid}, {severity}, seen {times}x."
        print(f"{seen} {advice}" if fatal else seen)
    if report.unread_lines:
        heading(
            f"{counted(report.unread_lines, 'driver line')} could not be read, "
            "so a fault may be missing here."
        )
        print_table(("LINE", "WHY", "TEXT"), ((u.line, u.problem, u.text) for u in report.unread))


def _rows(report: LogReport) -> list[tuple[object, ...]]:
    alike: dict[_Row, list[Finding | CardFault]] = {}
    for fault in report.card_faults:
        row = _Row(fault.pci, None, None, None, fault.action, fault.description)
        alike.setdefault(row, []).append(fault)
    withdrawn: dict[str, int] = {}  # by card, the line where the driver last asked for nothing
    for xid in report.events:
        description = xid.description
        if xid.xid == RECOVERY_ACTION_CHANGED and xid.action == "ignore" and _withdraws(xid):
            withdrawn[xid.pci], description = xid.line, "the driver withdrew its request"
        row = _Row(xid.pci, xid.gi, xid.ci, xid.xid, xid.action, description)
        alike.setdefault(row, []).append(xid)
    ended = {
        row
        for row, faults in alike.items()
        if row.xid == RECOVERY_ACTION_CHANGED and faults[-1].line < withdrawn.get(row.pci, 0)
    }
    grave = {row for row in alike if row.action in GRAVE} - ended
    failed = {row.pci for row in grave}

    def advice(row: _Row) -> str:
        if row in grave or (row.pci not in failed and row not in ended):
            return ADVICE[row.action]
        if row.pci in failed:
            return "This GPU has a graver fault, above."
        return f"The driver withdrew this on line {withdrawn[row.pci]}."

    rows = []
    for row in sorted(alike, key=lambda row: (row not in grave, alike[row][0].line)):
        times, first = sum(fault.times for fault in alike[row]), alike[row][0].line
        xid_cell = "-" if row.xid is None else row.xid
        rows.append((_place(row), xid_cell, times, first, row.description, advice(row)))
    return [*rows]


def _withdraws(xid: Finding) -> bool:
    return stated_recovery_action(xid.xid, xid.text, None) == 0


def _place(row: _Row) -> str:
    ids = (("GI", row.gi), ("CI", row.ci))
    return " ".join([row.pci, *(f"{name} {n}" for name, n in ids if n is not None)])
