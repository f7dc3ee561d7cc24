"""`gpubus top`."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec.structs import asdict, replace

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from gpubus.bus.usage import read_usage
from gpubus.protocol.usage import NodeUsage
from gpubus_cli.output.render import counted, heading, note, print_json, print_table
from gpubus_cli.output.usage_totals import Grouping, Total, pod_key, totals

_NOT_MEASURED = "-"
_NODES_NAMED = 3
_SORT_FIELDS = {
    "idle": "idle_gpus",
    "idle-memory": "idle_mib",
    "used": "used_gpus",
    "booked": "booked_gpus",
}


class TopSettings(Settings, frozen=True, kw_only=True):
    by: Annotated[Grouping, about("One row for each of these.")] = "pod"
    sort: Annotated[
        Literal["idle", "idle-memory", "used", "booked"], about("What puts a row on top.")
    ] = "idle"
    node: Annotated[str | None, about("Only this node.")] = None
    namespace: Annotated[str | None, about("Only this namespace's pods.", short="-n")] = None
    rows: Annotated[int, about("The most rows of a table; 0 for all.", ge=0)] = 30
    bus: BusSettings = BusSettings()
    output: Output = "table"


async def top(options: TopSettings) -> None:
    """Show what pods really use against what they have booked, the most wasteful first.

    Amounts are in whole GPUs, averaged over the last minute. -o json has every row, and each
    container.
    """
    gc.disable()
    async with connect(options.bus, "top") as bus:
        await (view := FleetView()).read(bus)
        if (node := options.node) and node not in view.inventories:
            raise UserError(f"no agent has reported a node {node}{suggest(node, view.inventories)}")
        nodes = [node] if node else sorted(view.inventories)
        answers = await read_usage(bus, nodes)
    reports = [_narrowed(answers[name], options.namespace) for name in nodes if name in answers]
    silent = [name for name in nodes if name not in answers]
    rows = totals(reports, options.by)
    field = _SORT_FIELDS[options.sort]
    rows.sort(key=lambda row: (getattr(row, field) is None, -(getattr(row, field) or 0)))
    if options.output == "json":
        print_json({"rows": list(map(asdict, rows)), "nodes": reports, "silent_nodes": silent})
        return
    if rows:
        _print_rows(rows, reports, options)
    elif any(report.knows_pods for report in reports):
        where = f" in {options.namespace}" if options.namespace else ""
        print(f"No pod{where} holds a card on the nodes that answered.")
    _print_unassigned(reports, options.rows or None)
    for line in _caveats(reports, silent) if nodes else ["No agent has reported a node."]:
        note(line)


def _narrowed(report: NodeUsage, namespace: str | None) -> NodeUsage:
    if not namespace:
        return report
    return replace(
        report,
        pods=tuple(pod for pod in report.pods if pod.namespace == namespace),
        unassigned=tuple(one for one in report.unassigned if one.pod.startswith(f"{namespace}/")),
    )


def _print_rows(rows: list[Total], reports: list[NodeUsage], options: TopSettings) -> None:
    by_pod = options.by == "pod"
    paused = {
        pod_key(pod)
        for report in (reports if by_pod else ())
        for pod in report.pods
        if any(container.throttle == "paused" for container in pod.containers)
    }

    def cells(row: Total) -> Iterator[object]:
        yield from [row.name] if by_pod else [row.name, row.pods]
        yield from (_shown(x, ".2f") for x in (row.booked_gpus, row.used_gpus, row.idle_gpus))
        yield from (_shown(mib, ",") for mib in (row.booked_mib, row.used_mib))
        unmeasured = f"{counted(row.unmeasured_pods, 'pod')} not fully measured"
        notes = {
            "simulated": row.simulated,
            "paused for a higher priority": row.name in paused,
            unmeasured: row.unmeasured_pods and not by_pod,
        }
        yield "; ".join(text for text, applies in notes.items() if applies)

    first = ["POD"] if by_pod else [options.by.upper(), "PODS"]
    shown = rows[: options.rows or None]
    print_table(
        [*first, "GPUS BOOKED", "USED", "IDLE", "MIB BOOKED", "USED", "NOTE"],
        (list(cells(row)) for row in shown),
    )
    if len(shown) < len(rows):
        print(f"and {len(rows) - len(shown):,} more; --rows 0 lists them")
    if idle := [row.idle_gpus for row in rows if row.idle_gpus is not None]:
        booked = sum(row.booked_gpus for row in rows)
        print(f"\nOf {booked:,.2f} booked GPUs, {sum(idle):,.2f} are known to be idle.")
    if any(row.unmeasured_pods for row in shown):
        note(f"{_NOT_MEASURED} means not measured, as cores are under MIG and MPS.")


def _print_unassigned(reports: list[NodeUsage], most: int | None) -> None:
    found = [(report.node, process) for report in reports for process in report.unassigned]
    found.sort(key=lambda pair: -(pair[1].used_mib or 0))
    if found:
        heading(f"Processes that belong to no assignment: {len(found):,}")
        print_table(
            ("NODE", "CARD", "PID", "COMMAND", "MIB", "CORES %", "POD"),
            (
                (
                    *(node, one.card, one.pid, one.command),
                    *(_shown(one.used_mib, ","), _shown(one.used_cores, ".0f")),
                    f"{one.pod} {one.container}".strip() or "none",
                )
                for node, one in found[:most]
            ),
        )


def _caveats(reports: list[NodeUsage], silent: list[str]) -> Iterator[str]:
    if simulated := sum(report.simulated for report in reports):
        yield f"The load on {counted(simulated, 'node')} is simulated."
    if silent:
        yield f"Left out, since no agent answered: {_some(silent)}"
    if unknown := [one.node for one in reports if not (one.knows_pods or one.problems)]:
        yield f"No pods are known where the agent serves no kubelet: {_some(unknown)}"
    problems = Counter(problem for report in reports for problem in report.problems)
    for problem, _ in problems.most_common(10):
        yield f"On {_some([one.node for one in reports if problem in one.problems])}: {problem}"


def _some(nodes: list[str]) -> str:
    more = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _shown(value: float | None, form: str) -> str:
    return _NOT_MEASURED if value is None else format(value, form)
