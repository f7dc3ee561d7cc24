"""The parts of Kubernetes' storage objects that bear on where a pod can run."""

from typing import Any

from gpubus.kube.objects import NodeSelector, Object, Part


class ClaimSpec(Part, frozen=True):
    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()


class ClaimStatus(Part, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


class CsiSource(Part, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class VolumeAffinity(Part, frozen=True):
    required: NodeSelector | None = None


class VolumeSpec(Part, frozen=True):
    node_affinity: VolumeAffinity = VolumeAffinity()
    csi: CsiSource | None = None
    aws_elastic_block_store: Any = None
    azure_disk: Any = None
    azure_file: Any = None
    cinder: Any = None
    gce_persistent_disk: Any = None
    portworx_volume: Any = None
    vsphere_volume: Any = None


class PersistentVolume(Object, frozen=True):
    spec: VolumeSpec = VolumeSpec()


class StorageClass(Object, frozen=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"


class AttachLimit(Part, frozen=True):
    count: int | None = None


class CsiNodeDriver(Part, frozen=True):
    name: str
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Part, frozen=True):
    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    spec: CsiNodeSpec = CsiNodeSpec()


class AttachmentSource(Part, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Part, frozen=True):
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class VolumeAttachment(Object, frozen=True):
    spec: AttachmentSpec = AttachmentSpec()
