"""What must hold, worked out from the API server's pods and the bus's messages alone."""

import json
from collections import Counter, defaultdict

from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, BookedCards, BookedCardsQuery
from tests.faults.system import CANARY, CARDS, MEMORY_MIB, NODE_OF, SHARE, SLOTS

CAPACITY = Counter(slots=SLOTS, memory=MEMORY_MIB, cores=100)
GANG, GANG_SIZE = "gpubus.dev/gang", 2


def asked(pod):
    """How many cards the pod wants, and what of each."""
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    count, memory, cores = (
        int(limits[name].replace("k", "000"))
        for name in (SHARE, "nvidia.com/gpumem", "nvidia.com/gpucores")
    )
    return count, Counter(slots=1, memory=memory, cores=cores)


def given(pod):
    record = pod["metadata"].get("annotations", {}).get("gpubus.dev/devices")
    return json.loads(record)["containers"]["main"] if record else []


def booked(pods):
    use = defaultdict(Counter)
    for pod in pods:
        for device in given(pod):
            use[device["gpu"]] += asked(pod)[1]
    return use


def no_card_overcommitted(pods):
    for pod in filter(given, pods):
        nodes = [NODE_OF[gpu] for gpu in {device["gpu"] for device in given(pod)}]
        assert nodes == [pod["spec"]["nodeName"]] * asked(pod)[0], f"wrong devices: {pod}"
    for gpu, use in booked(pods).items():
        assert use <= CAPACITY, f"{gpu} is over-committed: {use}"
    holders = Counter(device["device"] for pod in pods for device in given(pod))
    assert max(holders.values(), default=0) <= 1, f"held twice: {holders.most_common(1)}"


def gang_of(pod):
    return pod["metadata"].get("labels", {}).get(GANG)


def workloads(pods):
    """The pods of each gang, and each other pod by itself. Canaries are left out."""
    found = defaultdict(list)
    for pod in pods:
        if (name := pod["metadata"]["name"]).startswith("pod-"):
            found[gang_of(pod) or name].append(pod)
    return list(found.values())


def no_pod_stuck(pods, failed):
    """Nothing waits that would fit as things are or, if urgent, in place of the other pods."""
    urgent = [pod for pod in pods if pod["spec"]["priority"]]
    for workload in workloads(pods):
        waiting = [pod for pod in workload if not given(pod)]
        if not waiting:
            continue
        pod = waiting[0]
        (count, share), use = asked(pod), booked(urgent if pod in urgent else pods)
        places = 0
        for node in CARDS.keys() - {CANARY}:
            if pod["spec"].get("nodeName", node) == node:
                room = [g for g in CARDS[node] if g not in failed and use[g] + share <= CAPACITY]
                places += len(room) // count
        assert places < len(waiting), f"{pod['metadata']['name']} is stuck, and fits"


async def no_booking_leaked(bus, pods):
    ledger = await bus.ask(subjects.HOLDERS(), BookedCardsQuery(), BookedCards, WHO)
    held = {(h.pod, d) for node in ledger.nodes.values() for h in node for d in h.devices}
    written = {(f"default/{p['metadata']['name']}", d["device"]) for p in pods for d in given(p)}
    assert held == written, f"leaked: {held - written}, forgotten: {written - held}"


async def no_fault_lost(bus, failed, event_ids):
    """Subscribers and the allocator are told the truth, and each event is in the history."""
    truth = {
        f"{gpu}::{slot}": "unhealthy" if gpu in failed else "healthy"
        for gpu in NODE_OF
        for slot in range(SLOTS)
    }
    last = await _stored(bus, subjects.HEALTH_STREAM, subjects.HEALTH(), last_only=True)
    summaries = await _stored(bus, subjects.FLEET_STREAM, subjects.SUMMARY())
    for states in (
        {message["device"]: message["state"] for message in last},
        {d: g["state"] for node in summaries for g in node["groups"] for d in g["devices"]},
    ):
        assert states == truth, f"should be: {truth.items() - states.items()}"
    history = await _stored(bus, subjects.HISTORY_STREAM, subjects.HISTORY())
    lost = event_ids - {entry["event_id"] for entry in history}
    assert not lost, f"never judged: {lost}"


async def _stored(bus, stream, subject, **options):
    messages = []
    await bus.read(stream, subject, lambda m: messages.append(json.loads(m.data)), **options)
    return messages
