"""The nodes on which a pod's volumes can be used. Each filter also returns the nodes left."""

from collections import Counter
from collections.abc import Generator

from gpubus.kube.objects import NodeSelectorTerm
from gpubus.kube.storage import PersistentVolume
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import union
from gpubus_allocator.ledger.index.nodes import NodeIndex
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.volumes import Disk, PodVolumes

Stages = Generator[tuple[str, int], None, int]

# Each label of a volume, and the one that stands in for it on a node that lacks it.
_ZONE_LABELS = {
    f"{prefix}/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("failure-domain.beta.kubernetes.io", "topology.kubernetes.io")
    for level in ("zone", "region")
}
_CHOSEN_NODE = "volume.kubernetes.io/selected-node"


def reachable(ledger: Ledger, candidate: Candidate, nodes: int) -> Stages:
    volumes, index = ledger.volumes, ledger.node_index
    for key in candidate.pod.volumes.claims:
        claim, name = volumes.claims.get(key), key.partition("/")[2]
        if not (claim or ledger.in_cluster):
            continue  # A plan's files need not describe the storage.
        if volume := volumes.bound_volume(key):
            nodes = _in_zone(index, volume, _near(index, volume, nodes))
        elif claim and (chosen := claim.metadata.annotations.get(_CHOSEN_NODE)):
            nodes &= index.named(chosen)
        if (obstacle := volumes.obstacle(key)) and (ledger.in_cluster or volume):
            yield f"volume_claim:{name} {obstacle}", (nodes := 0)
        elif candidate.needs_bound_claims and not volume:
            yield f"needs_kube_scheduler:{name}", (nodes := 0)
        yield f"volume_zone:{name}", nodes
    return nodes


def attachable(ledger: Ledger, wanted: PodVolumes, nodes: int) -> Stages:
    volumes, index = ledger.volumes, ledger.node_index
    sharing = 0  # nodes that may have some of the disks already
    for key in wanted.claims:
        claim, users = volumes.claims.get(key), volumes.users(key)
        if claim and users and "ReadWriteOncePod" in claim.spec.access_modes:
            yield f"volume_in_use:{claim.metadata.name}", (nodes := 0)
        sharing |= union(map(index.named, users))
    if volumes.limits and (disks := volumes.disks((*wanted.claims, *wanted.inline))):
        roomy = _with_room(index, disks, nodes)
        for node in ledger.members.within(sharing & nodes & ~roomy):
            roomy |= _with_room(index, disks - volumes.disks_in_use(node.name), node.bit)
        yield "attach_limit", (nodes := roomy)
    return nodes


def _with_room(index: NodeIndex, disks: set[Disk], nodes: int) -> int:
    for driver, many in Counter(disk.driver for disk in disks).items():
        nodes = index.with_attachments(driver, many, nodes)
    return nodes


def _near(index: NodeIndex, volume: PersistentVolume, nodes: int) -> int:
    """Kubernetes matches a volume's affinity against labels alone."""
    required = volume.spec.node_affinity.required
    if required is None:
        return nodes
    return union(
        index.matching_term(NodeSelectorTerm(match_expressions=term.match_expressions), nodes)
        if term.match_expressions or not term.match_fields
        else nodes
        for term in required.node_selector_terms
    )


def _in_zone(index: NodeIndex, volume: PersistentVolume, nodes: int) -> int:
    """A node with no such label at all is taken to be in every zone."""
    labels = volume.metadata.labels
    for key in labels.keys() & _ZONE_LABELS:
        zones = [zone.strip() for zone in labels[key].split("__")]
        if all(zones):
            standing_in = index.labelled(_ZONE_LABELS[key], zones) & ~index.having(key)
            unlabelled = ~union(map(index.having, _ZONE_LABELS))
            nodes &= index.labelled(key, zones) | standing_in | unlabelled
    return nodes
