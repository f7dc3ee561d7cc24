"""Checks of the bus, and of what can be seen through it."""

import asyncio
from contextlib import suppress

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import BUS_ERRORS, Bus, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.bus.lock import BusLock
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, WaitingPods
from gpubus.protocol.health import DiskFull
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import Message
from gpubus.roles import OPERATOR, ROLES, VIEWER
from gpubus.runtime.election import LockError
from gpubus_cli.doctor.finding import Finding, some
from gpubus_cli.output.render import counted

_RENEWAL_SECONDS = 4  # A leader renews its lock every second.
_DISK_REPORT_SECONDS = 1  # Health reports a full disk twice a second.
_THROUGH_THE_BUS = ("health", "allocator", "agents", "limits")


async def check_bus(settings: BusSettings) -> tuple[list[Finding], list[Inventory]]:
    view = FleetView()
    try:
        async with connect(settings, "doctor") as bus:
            await view.read(bus)
            version = bus.client.connected_server_version
            name = f"NATS {version.major}.{version.minor}.{version.patch}"
            services = await _services(bus, name, settings.nats_user, bool(view.problem))
    except UserError as error:
        cause, _, fix = str(error).rpartition("; ")
        return _without_bus(cause or fix, fix if cause else "correct that setting"), []
    except BUS_ERRORS as error:
        fix = (
            "start nats-server with --jetstream, and log in as viewer or operator. A full disk "
            "can also stop JetStream: then make room, and restart NATS"
        )
        return _without_bus(f"JetStream does not answer ({error or 'timeout'})", fix), []
    inventories = [view.inventories[name] for name in sorted(view.inventories)]
    findings = [*services, *_agents(view), _limits(inventories)]
    return findings, inventories


def _without_bus(cause: str, fix: str) -> list[Finding]:
    failure = Finding("bus", "failed", f"{cause[0].upper()}{cause[1:]}.", f"{fix}.")
    return [failure, *(Finding(name, "skipped", "Needs the bus.") for name in _THROUGH_THE_BUS)]


async def _services(bus: Bus, server: str, login: str | None, unconfirmed: bool) -> list[Finding]:
    answers = Finding("bus", "ok", f"{server} answers, with JetStream.")
    if login in ROLES and login not in (OPERATOR.name, VIEWER.name):
        why, how = f"The login {login} may not ask.", "run this in the console's pod."
        return [answers, *(Finding(name, "skipped", why, how) for name in ("health", "allocator"))]
    full: list[DiskFull] = []
    async with bus.listen(subjects.DISK_FULL(), DiskFull, full.append):
        health, allocator, _ = await asyncio.gather(
            _health(bus, unconfirmed), _allocator(bus), asyncio.sleep(_DISK_REPORT_SECONDS)
        )
    if not full:
        return [answers, health, allocator]
    problem = f"JetStream's disk is full ({full[0].cause}), so no verdict or fault can be stored."
    fix = "make room in NATS's store_dir, or raise its max_file_store. Health then goes on unaided."
    waits = Finding("health", "skipped", "It is running, and waits for room on JetStream's disk.")
    return [Finding("bus", "failed", problem, fix), waits, allocator]


async def _health(bus: Bus, unconfirmed: bool) -> Finding:
    if not await _has_leader(bus):
        problem = "No health service is running, so new faults go unjudged and cards turn unknown."
        return Finding("health", "failed", problem, "start `gpubus health`, or read its log.")
    if unconfirmed:
        problem = "The health service has a leader, but it does not confirm its verdicts."
        return Finding("health", "failed", problem, "if it has not just started, read its log.")
    return Finding("health", "ok", "The health service has a leader.")


async def _has_leader(bus: Bus) -> bool:
    lock = BusLock(bus, "health")
    with suppress(TimeoutError, LockError):
        async with asyncio.timeout(_RENEWAL_SECONDS):
            first = await lock.read()
            while not (now := await lock.read()) or now == first or not now[0].identity:
                await asyncio.sleep(0.1)
            return True
    return False


async def _allocator(bus: Bus) -> Finding:
    try:
        waiting = await bus.ask(subjects.WAITING(), Message(), WaitingPods, WHO)
    except UserError:
        problem = "No allocator answers, so no pod is placed."
        return Finding("allocator", "failed", problem, "start `gpubus allocator`, or read its log.")
    return Finding("allocator", "ok", f"It answers; {counted(waiting.total, 'pod')} waiting.")


def _agents(view: FleetView) -> list[Finding]:
    if not view.inventories:
        fix = "start `gpubus node-agent`; with the chart, label a node gpubus.dev/agent=true."
        return [Finding("agents", "failed", "No agent has reported a node.", fix)]
    stuck: dict[str, list[str]] = {}
    unknown: dict[str, list[str]] = {}
    for name, inventory in sorted(view.inventories.items()):
        groups = health.groups if (health := view.current_health(name)) else ()
        if group := next((one for one in groups if one.state == "unknown"), None):
            unknown.setdefault(group.reason, []).append(name)
        elif not inventory.delivery.serving:
            stuck.setdefault(inventory.delivery.problem or "not serving kubelet", []).append(name)
    findings = [
        Finding(
            "agents",
            "failed",
            f"No pod is placed on {some(names)}: {problem}.",
            "run `gpubus doctor` in the agent's pod on that node.",
        )
        for problem, names in stuck.items()
    ] + [
        Finding(
            "agents",
            "warning",
            f"Cards on {some(names)} are in an unknown state ({reason}).",
            "see `gpubus status --state unknown`, and the agent's log.",
        )
        for reason, names in unknown.items()
    ]
    nodes = counted(len(view.inventories), "node")
    return findings or [Finding("agents", "ok", f"{nodes} reported, and none is silent or stuck.")]


def _limits(inventories: list[Inventory]) -> Finding:
    """MIG instances and Ascend chips are divided by the hardware."""
    shared = [
        one
        for one in inventories
        if (not one.simulated or one.delivery.enforcement)
        and any(gpu.vendor == "nvidia" and gpu.mig is None for gpu in one.gpus)
    ]
    if not shared:
        return Finding("limits", "skipped", "No real card is shared.")
    mend = (
        "install HAMi-core at the agent's --hami-core-library, or run MPS with --enforcement mps."
    )
    if missing := [one.node for one in shared if one.delivery.enforcement is None]:
        problem = f"Nothing enforces limits on {some(missing)}, so pods get only whole cards there."
        return Finding("limits", "failed", problem, mend)
    if waived := [one.node for one in shared if one.delivery.enforcement == "none"]:
        risk = f"With --enforcement none, a pod on {some(waived)} can take its neighbours' memory."
        return Finding("limits", "warning", risk, f"drop that flag, and {mend}")
    return Finding("limits", "ok", f"Enforced on {counted(len(shared), 'node')}.")
