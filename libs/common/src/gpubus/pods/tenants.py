"""A node's pod, with the devices that it was really given."""

from msgspec import Struct

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import ContainerDevices

ANY_CONTAINER = "*"  # A ResourceClaim's devices are the pod's. No container can have this name.


class Tenant(Struct, frozen=True, gc=False):
    pod: Pod
    devices: ContainerDevices  # empty for most pods
