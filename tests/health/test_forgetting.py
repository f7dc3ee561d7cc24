"""Which silent nodes health drops."""

import gc
import tracemalloc
from datetime import UTC, datetime, timedelta

from gpubus.protocol import subjects
from gpubus.protocol.agent import Event, Hello, Progress, Reading
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import Fault, GpuState
from gpubus_health.metrics import HealthMetrics
from gpubus_health.policy import Policy
from tests.health.cards import card

THEN = datetime(2027, 1, 1, tzinfo=UTC)
LATER = THEN + timedelta(days=1)


def test_only_a_node_that_is_long_silent_and_has_no_fault():
    judge = FleetHealth(Policy(), 30)
    hold = Fault(reason="held", action="clear", message="", event_id="", time=THEN)
    for name, fault in (("held", hold), ("sound", None)):
        record = GpuState(gpu=name, node=name, card=card(uuid=name), hold=fault)
        judge.restore(record, THEN, stored=True)
    judge.on_time_passed(30, THEN)
    assert judge.forget_one(LATER) is None  # A stored time alone is not believed.
    judge.on_time_passed(300, THEN)
    judge.take()
    assert judge.forget_one(THEN) is None
    assert judge.forget_one(LATER) == ("sound", {"sound"})
    assert judge.forget_one(LATER) is None
    assert judge.records.keys() == {"held"}


def test_memory_stays_flat_as_4000_nodes_come_and_go():
    fleet, metrics = FleetHealth(Policy(), 30), HealthMetrics()

    def come_and_go(name, has_gpu):
        gpu, where = f"GPU-{name}", {"node": name, "journal": name}
        gpus = (Progress(gpu=gpu, judged=0, last=2),) if has_gpu else ()
        fleet.on_hello(Hello(**where, session=name, gpus=gpus), THEN)
        events = {"check": {"card": card(uuid=gpu), "reading": Reading()}, "xid": {"xid": 13}}
        for seq, (kind, fields) in enumerate(events.items() if has_gpu else (), 1):
            event = Event(
                **where, **fields, version=1, id=f"{name}-{seq}", gpu=gpu, seq=seq, after=seq - 1,
                boot="b", time=THEN, kind=kind, source="driver",
            )  # fmt: skip
            fleet.on_event(event, THEN)
        subjects.HEALTH(name, gpu, f"{gpu}::0")
        fleet.on_time_passed(300, THEN)
        metrics.observe(fleet.take().history, None)
        assert fleet.forget_one(LATER) == (name, {gpu} if has_gpu else set())
        metrics.forget(name)

    tracemalloc.start()
    try:
        for number in range(4000):
            come_and_go(f"node-{number}", has_gpu=number % 4)
        gc.collect()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < 50_000
