"""What commit 3deac8d stored, which every later release must open. Never edit `v1/`.

The streams and the journal come from one run on the stand-in NVML library, on the node `n.1`:
GPU-a had Xid 119, GPU-b was held, GPU-m had Xid 48 in MIG-1, and GPU-c had Xid 13 and was given
to one of two pods. Then health was killed, GPU-c had Xid 79, and the agent was stopped.
`tenants` and `claims` come from agents that served a real kubelet.

A stream's file has its settings on the first line, and then a subject and a body on each.
"""

import json
from pathlib import Path

V1 = Path(__file__).with_name("v1")


def stream_names():
    return sorted(path.stem for path in (V1 / "streams").iterdir())


def read_stream(name):
    """Its settings, and its messages as (subject, body)."""
    settings, *lines = (V1 / "streams" / f"{name}.txt").read_text().splitlines()
    messages = (line.split(" ", 1) for line in lines)
    return json.loads(settings), [(subject, body.encode()) for subject, body in messages]


async def restore_streams(jetstream):
    for name in stream_names():
        settings, messages = read_stream(name)
        await jetstream.add_stream(**settings)
        for subject, body in messages:
            await jetstream.publish(subject, body)
