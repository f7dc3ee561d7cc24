"""What the agent's parts tell each other about MIG instances that are made on demand."""

from msgspec import Struct

from gpubus.model.mig_places import MigProfile, Place


class GpuInstance(Struct, frozen=True):
    """Whoever made it. Without a compute instance it is no device, but still takes its slices."""

    gi: int
    place: Place


class MigLayout(Struct, frozen=True, kw_only=True):
    """What a card that supports MIG can be divided into, and how it is divided now."""

    profiles: tuple[MigProfile, ...] = ()
    instances: tuple[GpuInstance, ...] = ()
    can_switch_on: bool = False  # MIG mode is off, and turning it on needs no reset
    problem: str | None = None  # why the driver does not say


class MakeInstance(Struct, frozen=True, tag=True):
    """A GPU instance with one compute instance. Answered with False if the slices are taken."""

    place: Place


class DestroyInstances(Struct, frozen=True, tag=True):
    """Answered once their last Xids have been reported."""

    instances: tuple[GpuInstance, ...]


class AwaitEvents(Struct, frozen=True, tag=True):
    """Answered once the Xids that the driver has queued have been reported."""


class SwitchMigOn(Struct, frozen=True, tag=True):
    """Answered with False, and nothing done, if a process uses the card."""


MigCommand = MakeInstance | DestroyInstances | AwaitEvents | SwitchMigOn


class MigDemand(Struct, frozen=True, kw_only=True):
    """What the node's pods need of its cards."""

    places: frozenset[str] = frozenset()
    running: frozenset[str] = frozenset()  # those that a running container has been given
    unsplit_gpus: frozenset[str] = frozenset()  # that pods may be using outside MIG mode
