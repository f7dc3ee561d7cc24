"""The resources under which a node counts each card. The agent and the allocator both go by it."""

from gpubus.cards import Card
from gpubus.pods.resource_names import ASCEND_PREFIX, REPLICA_SUFFIX, ResourceNames, mig_resource


def counted_as(card: Card, names: ResourceNames) -> str:
    """The resource that gets a pod this card, or one of its slots, by a count alone."""
    if card.gpu.vendor == "ascend":
        return ASCEND_PREFIX + card.gpu.model
    by_profile = card.mig if not card.plugin.mig_single else None
    resource = mig_resource(by_profile.profile) if by_profile else names.gpu
    return resource + REPLICA_SUFFIX if card.replicated and card.plugin.renamed else resource


def card_tokens(card: Card, names: ResourceNames) -> dict[str, int]:
    """What a healthy card adds to its node's allocatable resources."""
    resource, slots = counted_as(card, names), len(card.devices)
    if card.replicated or card.gpu.vendor == "ascend":
        return {resource: slots}
    if card.mig:
        return dict.fromkeys((resource, mig_resource(card.mig.profile), names.share), slots)
    return {names.gpu: 1, names.share: slots}
