"""What HAMi's, NVIDIA's or Huawei's plugin gave a container, going by its checkpoint entry."""

from msgspec.structs import replace

from gpubus.model.devices import owner_uuid
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.allocations import AssignedDevice
from gpubus_node_agent.delivery.cdi.edits import NodeDevices
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry

_NVIDIA_RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared")


def counts_cards(resource: str, names: ResourceNames) -> bool:
    return resource in _NVIDIA_RESOURCES or names.is_ours(resource)


def foreign_devices(entry: Entry, node: NodeDevices) -> tuple[AssignedDevice, ...]:
    """Empty if the entry does not tell, or its cards have left the node."""
    cards = node.cards
    # NVIDIA's ids name the card or its replica. HAMi ignores its ids, and only its variables tell.
    if all(owner_uuid(token) in cards for token in entry.tokens):
        return tuple(_by_id(token, node) for token in sorted(entry.tokens))
    if physical_ids := entry.env.get("ASCEND_VISIBLE_DEVICES"):
        chips = (card for card in cards.values() if card.gpu.vendor == "ascend")
        given = (c for c in chips if node.ascend_id(c.uuid) in physical_ids.split(","))
        template = entry.env.get("ASCEND_VNPU_SPECS")
        return tuple(_unsized(chip.whole()) if template else chip.whole() for chip in given)
    visible = entry.env.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    return tuple(
        _with_hami_limits(cards[uuid].whole(), position, entry.env)
        for position, uuid in enumerate(visible)
        if uuid in cards
    )


def _by_id(token: str, node: NodeDevices) -> AssignedDevice:
    whole = node.cards[owner_uuid(token)].whole()
    return whole if token == whole.device else _unsized(replace(whole, device=token))


def _unsized(device: AssignedDevice) -> AssignedDevice:
    """A container that shares the card and promises no size. Memory 0 would mean all of it."""
    return replace(device, memory_mib=1, cores=0)


def _with_hami_limits(whole: AssignedDevice, position: int, env: dict[str, str]) -> AssignedDevice:
    memory_mib = env.get(f"CUDA_DEVICE_MEMORY_LIMIT_{position}", "").removesuffix("m")
    cores = env.get("CUDA_DEVICE_SM_LIMIT", "0")
    if memory_mib.isdecimal() and cores.isdecimal():
        return replace(whole, memory_mib=int(memory_mib), cores=int(cores))
    return whole
