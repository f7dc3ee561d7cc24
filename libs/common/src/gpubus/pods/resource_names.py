"""The resource names by which pods ask for devices."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated

from gpubus.base.errors import UserError
from gpubus.base.settings import Settings, about
from gpubus.model.ascend import Chip

MIG_PREFIX = "nvidia.com/mig-"
ASCEND_PREFIX = "huawei.com/"
PRIORITY_RESOURCE = "nvidia.com/priority"
REPLICA_SUFFIX = ".shared"  # what NVIDIA's plugin adds under `renameByDefault`
SHARE_RESOURCE = "gpubus.dev/share"
# On a pod of ours that asks for a card only to make it look taken, or needed.
STAND_IN_LABEL = "gpubus.dev/stand-in"

# Real resources of other plugins that look like slips of the pen.
_LOOKALIKES = ("nvidia.com/gpu", "nvidia.com/pgpu", "huawei.com/Ascend910", "huawei.com/Ascend310")
_NAME = r"\A[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9._-]*\Z"


class RefusedError(UserError):
    """A pod that no node could ever take as written. `reason` is a stable code."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class ResourceSettings(Settings, frozen=True, kw_only=True):
    gpu_resource: Annotated[str, about("The resource that counts cards.", pattern=_NAME)] = (
        "nvidia.com/gpu"
    )
    memory_resource: Annotated[str, about("The resource for MiB per card.", pattern=_NAME)] = (
        "nvidia.com/gpumem"
    )
    memory_percentage_resource: Annotated[
        str, about("The resource for a percentage of each card's memory.", pattern=_NAME)
    ] = "nvidia.com/gpumem-percentage"
    cores_resource: Annotated[
        str, about("The resource for a percentage of each card's cores.", pattern=_NAME)
    ] = "nvidia.com/gpucores"
    ascend_superpod: Annotated[bool, about("Hand out Ascend 910C chips in pairs.")] = True


def mig_resource(profile: str) -> str:
    """As NVIDIA's plugin spells it: a resource name cannot hold the `+` of `1g.10gb+me`."""
    return MIG_PREFIX + profile.replace("+", ".")


class ResourceNames:
    def __init__(self, settings: ResourceSettings, chips: Mapping[str, Chip]) -> None:
        self.gpu = settings.gpu_resource
        self.share = SHARE_RESOURCE  # takes the place of `gpu` in a stored share
        self.replica = self.gpu + REPLICA_SUFFIX
        self.memory = settings.memory_resource
        self.percentage = settings.memory_percentage_resource
        self.cores = settings.cores_resource
        self.superpod = settings.ascend_superpod
        self.chips = {ASCEND_PREFIX + model: chip for model, chip in chips.items()}
        # These size a request. No plugin serves them, so Nodes do not list them.
        ascend_sizes = [name + suffix for name in self.chips for suffix in ("-memory", "-core")]
        self.sizes = frozenset(
            (self.memory, self.percentage, self.cores, PRIORITY_RESOURCE, *ascend_sizes)
        )
        self.names = self.sizes | {self.gpu, self.share, self.replica, *self.chips}

    def is_ours(self, resource: str) -> bool:
        return resource in self.names or resource.startswith(MIG_PREFIX)

    def meant(self, resource: str) -> str | None:
        """The resource of ours that another is most likely a misspelling of."""
        if "/" not in resource or self.is_ours(resource) or resource in _LOOKALIKES:
            return None
        return _nearest(resource.lower(), self.names)


@lru_cache(maxsize=1024)
def _nearest(resource: str, names: frozenset[str]) -> str | None:
    spellings = {name.lower(): name for name in names}
    matches = get_close_matches(resource, spellings, n=1, cutoff=0.87)
    return spellings[matches[0]] if matches else None
