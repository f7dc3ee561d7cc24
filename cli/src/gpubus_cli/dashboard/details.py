"""What the page shows of one card or one pod."""

import asyncio

from gpubus.model.devices import owner_uuid
from gpubus.protocol.usage import NodeUsage
from gpubus_cli.dashboard.feed import concerns, event_label
from gpubus_cli.dashboard.follower import Follower
from gpubus_cli.dashboard.tiles import Json, card_tile
from gpubus_cli.output.card_status import CardStatus
from gpubus_cli.output.usage_totals import pod_key


async def card(follower: Follower, node_name: str, uuid: str) -> Json:
    """`uuid` is a card's, a MIG instance's, or that of a GPU that is split into instances."""
    node = follower.board.nodes.get(node_name)
    parts = [c for c in (node.status.cards if node else ()) if uuid in (c.uuid, c.verdict.gpu)]
    gpu = parts[0].verdict.gpu if parts else uuid
    history, usage = follower.history(gpu), follower.usage(node_name)
    await asyncio.gather(history.refresh(), *([usage.refresh()] if parts else ()))
    report = (usage.value or {}).get(node_name)
    events = [one for one in reversed(history.value or []) if concerns(one, uuid)]
    device = parts[0].card if parts else None
    return {
        "node": node_name,
        "uuid": uuid,
        "gpu": gpu,
        "model": device and (device.gpu.model if len(parts) > 1 else parts[0].model),
        "pci": device and device.gpu.pci,
        "problem": node and node.status.problem,
        "parts": [card_tile(one) for one in parts],
        "pods": [pod for one in parts for pod in _pods(one, report)]
        if follower.allocator
        else None,
        "simulated": bool(report and report.simulated),
        "history": [
            (one.time, event_label(one), one.message, len(one.devices), one.detail)
            for one in events
        ],
        "history_problem": history.problem or ("not read yet" if history.value is None else ""),
    }


def _pods(card: CardStatus, report: NodeUsage | None) -> list[Json]:
    used = {pod_key(use): use for use in (report.pods if report else ()) if use.card == card.uuid}
    return [
        {
            "pod": one.pod,
            "booked": f"{one.memory_mib:,} MiB" if one.memory_mib else "all memory",
            "cores": one.cores,
            "devices": one.devices,
            "reserved": one not in card.bookings,
            "used_mib": used[one.pod].used_mib if one.pod in used else None,
            "used_cores": used[one.pod].used_cores if one.pod in used else None,
        }
        for one in card.bookings + card.reserved
    ]


async def pod(follower: Follower, name: str) -> Json:
    """As `gpubus explain` tells it."""
    answer = follower.explanation(name)
    await answer.refresh()
    found = answer.value
    return {
        "name": name,
        "explanation": found,
        "cards": [owner_uuid(one.device.device) for one in found.devices] if found else [],
        "problem": answer.problem,
    }
