"""The whole fleet's health, without I/O: messages go in, and a batch of writes comes out."""

from gpubus_health.fleet_health.batch import Batch
from gpubus_health.fleet_health.fleet import FleetHealth

__all__ = ["Batch", "FleetHealth"]
