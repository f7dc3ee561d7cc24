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
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import Message
from gpubus.roles import OPERATOR, ROLES, VIEWER
from gpubus.runtime.election import LockError
from gpubus_cli.doctor.finding import Finding, some
from gpubus_cli.output.render import counted

_RENEWAL_SECONDS = 4  # A leader renews its lock every second.
_THROUGH_THE_BUS = ("health", "allocator", "agents", "limits")


async def check_bus(settings: BusSettings) -> tuple[list[Finding], list[Inventory]]:
    view = FleetView()
    try:
        async with connect(settings, "doctor") as bus:
            await view.read(bus)
            version = bus.client.connected_server_version
            answers = (
                f"NATS {version.major}.{version.minor}.{version.patch} answers, with JetStream."
            )
            services = await _services(bus, settings.nats_user)
    except UserError as error:
        cause, _, fix = str(error).rpartition("; ")
        return _without_bus(cause or fix, fix if cause else "correct that setting"), []
    except BUS_ERRORS as error:
        fix = "start nats-server with --jetstream, and log in as viewer or operator"
        return _without_bus(f"JetStream does not answer ({error or 'timeout'})", fix), []
    inventories = [view.inventories[name] for name in sorted(view.inventories)]
    findings = [Finding("bus", "ok", answers), *services, *_agents(view), _limits(inventories)]
    return findings, inventories


def _without_bus(cause: str, fix: str) -> list[Finding]:
    failure = Finding("bus", "failed", f"{cause[0].upper()}{cause[1:]}.", f"{fix}.")
    return [failure, *(Finding(name, "skipped", "Needs the bus.") for name in _THROUGH_THE_BUS)]


async def _services(bus: Bus, login: str | None) -> list[Finding]:
    if login in ROLES and login not in (OPERATOR.name, VIEWER.name):
        why, how = f"The login {login} may not ask.", "run this in the console's pod."
        return [Finding(name, "skipped", why, how) for name in ("health", "allocator")]
    return list(await asyncio.gather(_health(bus), _allocator(bus)))


async def _health(bus: Bus) -> Finding:
    lock = BusLock(bus, "health")
    with suppress(TimeoutError, LockError):
        async with asyncio.timeout(_RENEWAL_SECONDS):
            first = await lock.read()
            while not (now := await lock.read()) or now == first or not now[0].identity:
                await asyncio.sleep(0.1)
            return Finding("health", "ok", "The health service has a leader.")
    return Finding(
        "health",
        "failed",
        "No health service is running, so new faults take no card out of service.",
        "start `gpubus health`, or read its log.",
    )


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
        groups = view.health[name].groups if name in view.health else ()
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
