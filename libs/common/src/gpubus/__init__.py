"""What the gpubus services share, and what a subscriber imports: `gpubus.subscribe`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubus.base.errors import UserError
    from gpubus.base.settings import BusSettings
    from gpubus.protocol.health import DeviceHealth
    from gpubus.subscriber import subscribe

__all__ = ["BusSettings", "DeviceHealth", "UserError", "subscribe"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that offline commands do not pay for the NATS client.
    if name in __all__:
        return getattr(import_module("gpubus.subscriber"), name)
    raise AttributeError(name)
