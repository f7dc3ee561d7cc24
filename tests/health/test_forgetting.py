"""Which silent nodes health drops."""

from datetime import UTC, datetime, timedelta

from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import Fault, GpuState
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
