"""A node and its cards as the page draws them. The page computes no figure of its own."""

from collections import Counter

from gpubus.model.devices import LogicalDevice
from gpubus_cli.dashboard.board import card_words
from gpubus_cli.output.card_status import CardStatus, NodeStatus
from gpubus_cli.output.figures import cores_text, memory_text, percent

Json = dict[str, object]


def node_tile(node: NodeStatus, search: str = "") -> Json:
    models = Counter(card.model for card in node.cards).items()
    return {
        "name": node.name,
        "models": ", ".join(f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models),
        "simulated": node.inventory.simulated,
        "cordoned": node.cordoned,
        "problem": node.problem,
        "cards": [card_tile(card, search) for card in node.cards],
    }


def card_tile(card: CardStatus, search: str = "") -> Json:
    pods = [one.pod for one in card.bookings] + [f"{one.pod} (reserved)" for one in card.reserved]
    return {
        "uuid": card.uuid,
        "label": card.label,
        "message": card.verdict.message if card.label != "healthy" else "",
        "cordoned": card.cordoned,
        "marked": bool(search) and search in card_words(card),
        "memory": (percent(card.booked_mib, card.memory_mib), f"{memory_text(card)} GiB"),
        "cores": (percent(card.booked_cores, card.cores), cores_text(card)),
        "devices": [
            (verdict.state, _use(card, device), device.id.lower() == search)
            for device, verdict in zip(card.devices, card.verdicts, strict=True)
        ],
        # What was searched for comes first, where it is not cut off.
        "pods": sorted(pods, key=lambda pod: search not in pod) if card.pods_known else None,
    }


def _use(card: CardStatus, device: LogicalDevice) -> str:
    if not card.pods_known:
        return "unsure"
    if card.pods_on(device) or any(one.whole for one in card.bookings):
        return "booked"
    is_reserved = any(device.id in one.devices for one in card.reserved)
    return "free" if (card.free_mib or card.is_free) and not is_reserved else "closed"
