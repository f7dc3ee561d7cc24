"""From a container's devices to its CDI edits. No I/O but for resolving configured paths."""

from collections.abc import Sequence

from msgspec import Struct

from gpubus.cards import Card
from gpubus.model.devices import owner_uuid
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Enforcement
from gpubus_node_agent.delivery.cdi import limits, nvidia_spec
from gpubus_node_agent.delivery.cdi.spec import DeviceNode, Edits, Spec, variables
from gpubus_node_agent.delivery.settings import DeliverySettings

# With any other value, NVIDIA's runtime would add the cards that it names.
NO_FURTHER_CARDS = {"NVIDIA_VISIBLE_DEVICES": "void"}

_ASCEND_NODE = "/dev/davinci"


class WithheldError(Exception):
    """Why a container gets nothing for now. The message reaches the pod's Events."""


class NotYetError(WithheldError):
    """What is missing may be on its way."""


class NodeDevices(Struct, frozen=True, kw_only=True):
    """The node at one moment. The dictionaries go by the UUID of the card or MIG instance."""

    simulated: bool
    cards: dict[str, Card]
    nodes: dict[str, tuple[str, ...]]
    unusable: dict[str, str]
    enforcement: Enforcement | None
    driver: Spec | None = None
    capabilities_major: int | None = None  # of /dev/nvidia-caps/*
    problem: str | None = None  # why no card can be delivered

    @property
    def shared_edits(self) -> Edits:
        return nvidia_spec.shared_edits(self.driver) if self.driver else Edits()

    def ascend_id(self, uuid: str) -> str:
        """The physical id. A simulated chip has no device node, so its position stands in."""
        if nodes := self.nodes.get(uuid):
            return nodes[0].removeprefix(_ASCEND_NODE)
        chips = [card.uuid for card in self.cards.values() if card.gpu.vendor == "ascend"]
        return str(chips.index(uuid))


def container_edits(
    devices: Sequence[AssignedDevice], node: NodeDevices, settings: DeliverySettings
) -> Edits:
    """Raises `WithheldError`."""
    if node.problem:
        raise WithheldError(node.problem)
    given = [(_usable_card(device, node), device) for device in devices]
    edits = variables(GPUBUS_DEVICES=",".join(one.device for one in devices), **NO_FURTHER_CARDS)
    if chips := [pair for pair in given if pair[0].gpu.vendor == "ascend"]:
        edits += _ascend_edits(chips, node)
    if node.driver:
        for card, _ in given:
            own = nvidia_spec.card_edits(node.driver, card.uuid, node.nodes[card.uuid])
            edits += nvidia_spec.with_numbers(own, node.capabilities_major) if card.slices else own
    if divisible := [pair for pair in given if pair[0].divisible]:
        edits += limits.limit_variables(divisible)
        if not node.simulated:
            if not node.enforcement and any(card.is_part(one) for card, one in divisible):
                why = limits.why_not_in_force(settings)
                raise WithheldError(f"nothing would keep it to its part of the card: {why}")
            edits += limits.enforcing_edits(divisible, node.enforcement, settings)
    return edits


def _usable_card(device: AssignedDevice, node: NodeDevices) -> Card:
    uuid = owner_uuid(device.device)
    if uuid not in node.cards:
        raise WithheldError(f"{uuid} is no longer on this node")
    if uuid in node.unusable:
        raise WithheldError(node.unusable[uuid])
    if node.cards[uuid].slices and not (node.simulated or node.nodes[uuid]):
        raise NotYetError(f"the MIG instance for {uuid} has not been made yet")
    return node.cards[uuid]


def _ascend_edits(chips: Sequence[limits.CardDevice], node: NodeDevices) -> Edits:
    """Huawei's runtime reads the variables, makes the vNPU and adds the driver's files."""
    edits = variables(ASCEND_VISIBLE_DEVICES=",".join(node.ascend_id(c.uuid) for c, _ in chips))
    if template := chips[0][1].template:
        return edits + variables(ASCEND_VNPU_SPECS=template)
    paths = (path for chip, _ in chips for path in node.nodes[chip.uuid])
    return edits + Edits(device_nodes=tuple(DeviceNode(path=path) for path in paths))
