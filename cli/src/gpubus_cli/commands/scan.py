"""`gpubus scan`: the GPU faults in a saved kernel log, explained."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from gpubus.base.settings import Output, Settings, about
from gpubus.xids import FELL_OFF_THE_BUS, meaning
from gpubus_cli.output.log_report import (
    CardFault,
    Finding,
    LogReport,
    SwitchError,
    print_log_report,
)
from gpubus_cli.output.render import note, print_json
from gpubus_health.policy import Policy, XidActions
from gpubus_node_agent.kernel_log.assembler import ErrorAssembler
from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.kernel_log.saved.file import read_log
from gpubus_node_agent.kernel_log.saved.messages import Found, deciding_text

_CARD_FAULTS = {
    "pcie_failed": "the card failed PCIe error recovery",
    "init_failed": "the card cannot start",
}


class ScanSettings(Settings, frozen=True, kw_only=True):
    log: Annotated[Path, about("A file, or - for standard input.", positional="[LOG]")] = Path("-")
    xid_actions: XidActions = ()
    output: Output = "table"


def scan(settings: ScanSettings) -> None:
    """Explain the Xids and other GPU faults in saved dmesg, journalctl or syslog output.

    LOG is a file; with - or none, standard input is read.
    """
    report = explain(read_log(settings.log), Policy.read(settings.xid_actions, os.environ))
    if not report.driver_lines:
        note("If the log is empty: reading the kernel log often needs root.")
    if settings.output == "json":
        print_json(report)
    else:
        print_log_report(report)


def explain(messages: Iterable[tuple[int, Found]], policy: Policy) -> LogReport:
    report, assembler = LogReport(), ErrorAssembler()
    uuids: dict[str, str] = {}
    fallen: dict[str, str] = {}  # by PCI address, the kind of entry that said so first
    unsettled: tuple[int, str] | None = None  # a PCIe error, until the kernel gives its outcome
    for line, (text, entry, problem, times) in messages:
        report.driver_lines += not text.startswith("pcieport")
        if problem:
            report.add_unread(line, problem, text)
        if entry is None:
            continue
        if entry.kind == "pcie_error":
            unsettled = line, text
        elif entry.kind in ("pcie_failed", "port_failed", "port_recovered"):
            unsettled = None
        if (entry := assembler.add(entry)) is None:
            continue
        if entry.kind == "uuid":
            uuids[entry.pci] = entry.text
        elif entry.kind == "driver_loaded":
            fallen.clear()
        # The driver logs one fall from the bus both with its number and without.
        elif entry.code != FELL_OFF_THE_BUS or (
            fallen.setdefault(entry.pci, entry.kind) == entry.kind
        ):
            _add_fault(report, line, entry, times, uuids.get(entry.pci), policy)
    if unsettled:
        report.add_unread(unsettled[0], "a PCIe error whose outcome is missing", unsettled[1])
    return report


def _add_fault(
    report: LogReport, line: int, entry: Entry, times: int, gpu: str | None, policy: Policy
) -> None:
    pci, code, text = entry.pci, entry.code, entry.text
    if entry.kind == "sxid":
        error = SwitchError(line, pci, code, entry.fatal, text, entry.link, times)
        report.switch_errors.append(error)
    elif description := _CARD_FAULTS.get(entry.kind):
        fault = CardFault(line, pci, gpu, entry.kind, "reboot_node", description, text, times)
        report.card_faults.append(fault)
    else:
        verdict = policy.action(code, deciding_text(entry) or ""), meaning(code).description
        where = line, pci, gpu, code, entry.gi, entry.ci
        report.events.append(Finding(*where, *verdict, entry.pid, entry.process, text, times))
