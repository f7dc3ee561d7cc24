"""Kubelet's device checkpoint: which container got which answer to Allocate."""

from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from gpubus_node_agent.delivery.cdi.spec import qualified
from gpubus_node_agent.delivery.kubelet.kubelet_pb2 import ContainerResponse

FILE_NAME = "kubelet_internal_checkpoint"


class Entry(Struct, frozen=True, kw_only=True):
    pod_uid: str
    container: str
    resource: str
    tokens: frozenset[str]
    nonce: str | None  # None: another plugin served it
    env: dict[str, str]


class _RawEntry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    container_name: str
    resource_name: str
    ids_by_numa_node: dict[str, list[str]] = field(name="DeviceIDs")
    alloc_resp: bytes | None


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[_RawEntry] | None


class _Checkpoint(Struct, rename="pascal"):
    data: _Data


def read_checkpoint(path: Path) -> list[Entry] | str:
    """The entries, or why they cannot be read. Those of dead pods linger."""
    try:
        data = msgspec.json.decode(path.read_bytes(), type=_Checkpoint).data
        return [_entry(raw) for raw in data.pod_device_entries or ()]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.DecodeError, DecodeError) as error:
        return f"kubelet's checkpoint {path} cannot be read: {error}"


def _entry(raw: _RawEntry) -> Entry:
    response, prefix = ContainerResponse.FromString(raw.alloc_resp or b""), qualified("")
    ours = [cdi.name for cdi in response.cdi_devices if cdi.name.startswith(prefix)]
    return Entry(
        pod_uid=raw.pod_uid,
        container=raw.container_name,
        resource=raw.resource_name,
        tokens=frozenset(token for ids in raw.ids_by_numa_node.values() for token in ids),
        nonce=ours[0].removeprefix(prefix) if ours else None,
        env=dict(response.envs),
    )
