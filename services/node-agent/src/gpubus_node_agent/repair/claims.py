"""The DRA claims that have a repair's cards."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpubus.model.devices import Gpu
from gpubus.protocol.repair import Repair
from gpubus_node_agent.delivery.claims import PreparedClaim


def with_claims(repair: Repair, gpus: Iterable[Gpu], claims: Iterable[PreparedClaim]) -> Repair:
    """A device's name starts with its card's slot. No claim is prepared on a card that is held."""
    slots = tuple(gpu.slot for gpu in gpus if gpu.uuid in repair.gpus)
    using = [
        claim
        for claim in claims
        if any(name.startswith(slots) for names in claim.devices.values() for name in names)
    ]
    return replace(
        repair,
        claims=tuple(f"{claim.namespace}/{claim.name}" for claim in using),
        claim_pods=tuple(uid for claim in using for uid in claim.first_pods),
    )
