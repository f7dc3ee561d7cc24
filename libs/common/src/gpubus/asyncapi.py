"""The public subjects as an AsyncAPI document.

Run `python -m gpubus.asyncapi > docs/asyncapi.json` after a change.
"""

import json
from typing import Any

import msgspec

from gpubus.protocol import subjects
from gpubus.protocol.agent import Event
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.health import Confirmation, DeviceHealth
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import VERSION
from gpubus.protocol.subjects import STREAMS, Subject
from gpubus.roles import ROLES

PUBLIC: dict[Subject, tuple[type, str]] = {
    subjects.HEALTH: (DeviceHealth, "One logical device, for each event that reaches it."),
    subjects.CONFIRMATIONS: (Confirmation, "Twice a second, while the verdicts are current."),
    subjects.INVENTORY: (Inventory, "A node's GPUs and logical devices, on change."),
    subjects.EVENTS: (Event, "A raw hardware event. One that is sent again keeps its id."),
    subjects.ALLOCATIONS: (Allocation, "A pod that is placed, pending, refused or released."),
}

_PARAMETERS = {
    "node": "The node's name.",
    "gpu": "The UUID of the physical card or chip.",
    "device": "The logical device: <uuid>::<n> for a replica, or a MIG UUID.",
    "namespace": "The pod's namespace.",
    "pod": "The pod's name.",
}
_ABOUT = (
    "What gpubus publishes on NATS. In a subject token, `.` is written `_`; the body has each name "
    "unchanged. Ignore fields that you do not know, and refuse a `version` above this document's."
)


def document() -> dict[str, Any]:
    payloads, schemas = msgspec.json.schema_components(
        [kind for kind, _ in PUBLIC.values()], ref_template="#/components/schemas/{name}"
    )
    channels = {
        subject.prefix.removeprefix("gpubus."): _channel(subject, payload)
        for subject, payload in zip(PUBLIC, payloads, strict=True)
    }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "gpubus", "version": str(VERSION), "description": _ABOUT},
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": {
            f"send_{name}": {"action": "send", "channel": {"$ref": f"#/channels/{name}"}}
            for name in channels
        },
        "components": {"schemas": schemas},
    }


def _channel(subject: Subject, payload: dict[str, Any]) -> dict[str, Any]:
    kind, description = PUBLIC[subject]
    return {
        "address": ".".join([subject.prefix, *(f"{{{name}}}" for name in subject.parameters)]),
        "description": description,
        "parameters": {name: {"description": _PARAMETERS[name]} for name in subject.parameters},
        "messages": {kind.__name__: {"payload": payload}},
        "x-stream": next((stream.name for stream in STREAMS if subject in stream.subjects), None),
        "x-heard-by": [role.name for role in ROLES.values() if subject() in role.hears],
    }


if __name__ == "__main__":
    print(json.dumps(document(), indent=2))
