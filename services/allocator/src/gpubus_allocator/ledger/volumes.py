"""Claims, volumes and attach limits, as kube-scheduler's four volume filters read them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpubus.kube.objects import Pod
from gpubus.kube.storage import (
    CsiNode,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
    VolumeSpec,
)
from gpubus_allocator.ledger.counts import Counts, count

# Kubernetes hands each of these built-in volume types to a CSI driver, whose limit then applies.
_DRIVERS = {
    "awsElasticBlockStore": "ebs.csi.aws.com",
    "azureDisk": "disk.csi.azure.com",
    "azureFile": "file.csi.azure.com",
    "cinder": "cinder.csi.openstack.org",
    "gcePersistentDisk": "pd.csi.storage.gke.io",
    "portworxVolume": "pxd.portworx.com",
    "vsphereVolume": "csi.vsphere.vmware.com",
}
_BUILT_IN_FIELDS = {
    field.name: _DRIVERS[field.encode_name]
    for field in msgspec.structs.fields(VolumeSpec)
    if field.encode_name in _DRIVERS
}


class Disk(NamedTuple):
    """What counts once against a driver's attach limit."""

    driver: str
    handle: str


class PodVolumes(Struct, frozen=True, gc=False):
    claims: tuple[str, ...] = ()  # namespace/name
    inline: tuple[Disk, ...] = ()


NO_VOLUMES = PodVolumes()


def read_volumes(pod: Pod) -> PodVolumes:
    claims, inline, own = [], [], pod.metadata
    for volume in pod.spec.volumes:
        if isinstance(source := volume.get("persistentVolumeClaim"), dict):
            claims.append(f"{own.namespace}/{source.get('claimName', '')}")
        elif "ephemeral" in volume:
            claims.append(f"{own.namespace}/{own.name}-{volume.get('name', '')}")
        else:
            inline += [Disk(_DRIVERS[kind], str(volume[kind])) for kind in volume.keys() & _DRIVERS]
    if not (claims or inline):
        return NO_VOLUMES
    return PodVolumes(tuple(dict.fromkeys(claims)), tuple(inline))


class Volumes:
    """The cluster's storage objects, and which nodes use each claim.

    `stale` collects the nodes whose count of attached disks may have changed.
    """

    def __init__(self) -> None:
        self.claims: dict[str, PersistentVolumeClaim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.limits: dict[str, dict[str, int]] = {}  # by node, then by driver
        self.stale: set[str] = set()
        self._users: Counts[str, str] = {}  # by claim, then by node
        self._used: Counts[str, str | Disk] = {}  # by node, then by claim or inline disk
        self._attachments: dict[str, VolumeAttachment] = {}
        self._attached: Counts[str, str] = {}  # by node, then by volume
        self._claim_of: dict[str, str] = {}  # by volume

    def set_claim(self, key: str, claim: PersistentVolumeClaim | None) -> None:
        if before := self.claims.pop(key, None):
            self._claim_of.pop(before.spec.volume_name, None)
        if claim:
            self.claims[key] = claim
            self._claim_of[claim.spec.volume_name] = key
        self.stale.update(self.users(key))

    def set_volume(self, name: str, volume: PersistentVolume | None) -> str:
        """Returns the claim that it is bound to, if any."""
        self.volumes.pop(name, None)
        if volume:
            self.volumes[name] = volume
        claim = self._claim_of.get(name, "")
        self.stale.update(self.users(claim))
        return claim

    def set_limits(self, node: str, csi_node: CsiNode | None) -> None:
        drivers = csi_node.spec.drivers or () if csi_node else ()
        counts = {driver.name: driver.allocatable.count for driver in drivers}
        self.limits.pop(node, None)
        if limits := {name: most for name, most in counts.items() if most is not None}:
            self.limits[node] = limits
        self.stale.add(node)

    def set_attachment(self, name: str, attachment: VolumeAttachment | None) -> str:
        """Returns its node."""
        node = ""
        for one, sign in ((self._attachments.pop(name, None), -1), (attachment, 1)):
            if one:
                node = one.spec.node_name
                count(self._attached, node, one.spec.source.persistent_volume_name, sign)
                self.stale.add(node)
        if attachment:
            self._attachments[name] = attachment
        return node

    def charge(self, node: str, volumes: PodVolumes, sign: int) -> None:
        for claim in volumes.claims:
            count(self._users, claim, node, sign)
        used: list[str | Disk] = [*volumes.claims, *volumes.inline]
        for one in used:
            count(self._used, node, one, sign)
        self.stale.add(node)

    def users(self, claim: str) -> Iterable[str]:
        """The nodes where a pod uses the claim."""
        return self._users.get(claim, ())

    def bound_volume(self, claim_key: str) -> PersistentVolume | None:
        claim = self.claims.get(claim_key)
        if claim is None or "pv.kubernetes.io/bind-completed" not in claim.metadata.annotations:
            return None
        return self.volumes.get(claim.spec.volume_name)

    def obstacle(self, claim_key: str) -> str | None:
        """Why no node will do for a pod with this claim."""
        claim = self.claims.get(claim_key)
        if claim is None:
            return "does not exist"
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if claim.status.phase == "Lost":
            return "has lost its volume"
        if self.bound_volume(claim_key):
            return None
        kind = self.classes.get(claim.spec.storage_class_name or "")
        waits_for_pod = kind and kind.volume_binding_mode == "WaitForFirstConsumer"
        return None if waits_for_pod and not claim.spec.volume_name else "is not bound to a volume"

    def disks(self, used: Iterable[str | Disk]) -> set[Disk]:
        return {disk for one in used for disk in self._disk(one)}

    def disks_in_use(self, node: str) -> set[Disk]:
        return self.disks(self._used.get(node, ()))

    def free_attachments(self, node: str) -> dict[str, int]:
        """By driver. A disk counts until it has been detached, which is after its pod has gone."""
        free = dict(self.limits.get(node, {}))
        if free:
            lingering = (self.volumes.get(name) for name in self._attached.get(node, ()))
            disks = self.disks_in_use(node).union(*(_disk_of(one) for one in lingering if one))
            for disk in disks:
                if disk.driver in free:
                    free[disk.driver] -= 1
        return free

    def _disk(self, used: str | Disk) -> Iterator[Disk]:
        if isinstance(used, Disk):
            yield used
        elif claim := self.claims.get(used):
            if volume := self.volumes.get(claim.spec.volume_name):
                yield from _disk_of(volume)
            elif kind := self.classes.get(claim.spec.storage_class_name or ""):
                yield Disk(kind.provisioner, used)


def _disk_of(volume: PersistentVolume) -> list[Disk]:
    if csi := volume.spec.csi:
        return [Disk(csi.driver, csi.volume_handle)]
    fields = _BUILT_IN_FIELDS.items()
    return [Disk(driver, volume.metadata.name) for at, driver in fields if getattr(volume.spec, at)]
