"""What the agent needs of a vendor's driver library.

A backend lives in the worker process. Its calls may block for ever: each card has a thread of its
own, and so has `wait`. Nothing is closed, since the process ends instead.
"""

from typing import Protocol

from msgspec import Struct

from gpubus.model.devices import Gpu
from gpubus.protocol.agent import Reading
from gpubus_node_agent.driver.mig import MigCommand, MigLayout
from gpubus_node_agent.driver.samples import Sampled


class BackendError(Exception):
    """A call failed, and may succeed later. The message is shown to operators."""


class DriverUnavailableError(BackendError):
    """The library or the kernel driver is missing, or went away."""


class CardLostError(BackendError):
    """The card has left the bus, or no longer answers."""


class ResetRequiredError(BackendError):
    """The driver will not describe the card until it has been reset."""


class NoAccessError(BackendError):
    """The card is sound for all we know, but this process may not open it."""


class LinkEnd(Struct, frozen=True):
    """The far end of an NVLink: a GPU or a switch. None where the driver cannot say."""

    pci: str | None = None
    port: int | None = None


class Performance(Struct, frozen=True, kw_only=True):
    """One moment's signs of a slow card. None means that the driver cannot say."""

    clock_limits: frozenset[str] | None = None  # of "power_brake", "thermal" and "slowdown"
    pcie_lanes: int | None = None
    saving_power: bool = False  # An idle card may narrow its PCIe link.
    nvlinks_up: dict[int, LinkEnd] | None = None
    fabric_limited: bool = False


class PolledGpu(Struct, frozen=True, kw_only=True):
    """All that one poll tells of a card."""

    gpu: Gpu  # The agent fills in `devices` from its settings, unless the backend has.
    reading: Reading = Reading()
    # The /dev paths of the card, and of each MIG instance, by UUID. No shared control nodes.
    device_nodes: dict[str, tuple[str, ...]]
    performance: Performance = Performance()
    mig_layout: MigLayout | None = None  # read only where instances are made on demand
    energy_mj: int | None = None  # since the driver last started the card
    unmonitored: str | None = None  # why faults on this card would be missed
    no_events: str | None = None  # why `wait` reports nothing; the kernel log can make up for that


class Xid(Struct, frozen=True, tag=True):
    gpu: str
    xid: int
    gi: int | None = None
    ci: int | None = None


class ReadPersistence(Struct, frozen=True, tag=True):
    """Answered with whether the card's persistence mode is on."""


# What the agent can ask of one card. Each kind is a tagged struct, and its answer is plain data.
GpuCommand = MigCommand | ReadPersistence


class Backend(Protocol):
    """One vendor's library. Its calls may block, so only the worker process makes them."""

    def open(self) -> str:
        """Loads the library and returns the driver's version."""

    def count(self) -> int:
        """How many cards the driver lists now, lost ones included."""

    def attach(self, index: int) -> str:
        """Returns that card's UUID. May be called again for the same card."""

    def poll(self, uuid: str) -> PolledGpu:
        """Describes an attached card afresh."""

    def execute(self, uuid: str, command: GpuCommand) -> object:
        """Called on the card's own thread, so never during its poll."""

    def sample(self, uuid: str, period_seconds: float) -> Sampled:
        """What an attached card's processes hold now, and have computed over that time."""

    def wait(self, timeout_seconds: float) -> Xid | str | None:
        """An Xid, the UUID of a card worth polling now, or None. An error polls every card."""
