"""The whole cards that waiting shares ask an autoscaler for."""

import pytest

from gpubus_allocator.stand_ins.machines import INSTANCE_TYPE, Machines
from gpubus_allocator.stand_ins.manifests import pending_names
from gpubus_allocator.stand_ins.shortage import ShortageSearch
from tests.allocator.builders import card, node, pod, quota, set_quota
from tests.allocator.story import Story, member

TOLERATION = {"key": "team", "operator": "Exists"}


def full(name="n", *cards, **fields):
    """A story in which one pod has all the cards of a node."""
    cards = cards or (card(), card())
    story = Story(node(name, *cards, **fields))
    spec = {"tolerations": [TOLERATION]}
    assert story.create(pod("filler", namespace="other", gpu=len(cards), spec=spec))
    return story


def shares(count, mib, prefix="s", **fields):
    return [pod(f"{prefix}{n}", mib=mib, **fields) for n in range(count)]


def shortage(story, machines=None):
    story.wait(2)
    steps = ShortageSearch(story.scheduler, machines or Machines(story.ledger)).run()
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def needs(story, machines=None):
    return list(shortage(story, machines).needs.elements())


def cards(story, machines=None):
    return sum(need.cards for need in needs(story, machines))


@pytest.mark.parametrize(
    ("count", "size", "expected"),
    [
        (9, {"mib": 12000}, 5),
        (3, {"mib": 13000}, 3),
        (4, {"percent": 25}, 1),
        (4, {"mib": 100, "cores": 60}, 4),
        (11, {"mib": 100}, 2),  # A card has ten slots.
        (3, {"gpu": 2, "mib": 12000}, 4),
        (5, {"gpu": 1}, 0),  # An autoscaler sees these for itself.
        (1, {"mib": 25000}, 0),
    ],
)
def test_shares_ask_for_the_cards_that_they_would_fill(count, size, expected):
    story = full()
    story.create(*(pod(f"p{n}", **size) for n in range(count)))
    assert cards(story) == expected


def test_memory_that_is_too_scattered_asks_for_a_card():
    story = Story(node("n", card(), card()))
    assert story.create(*shares(2, 14000), pod("late", mib=15000)) == ["s0", "s1"]
    assert cards(story) == 1
    story.end("s0")
    assert cards(story) == 0


def test_a_need_has_its_pods_demands_and_rules():
    taints = [{"key": "team", "effect": "NoSchedule"}]
    story = full(labels={"pool": "a"}, taints=taints)
    spec = {"nodeSelector": {"pool": "a"}, "tolerations": [TOLERATION]}
    story.create(*shares(2, 6000, spec=spec, resources={"cpu": "1500m", "memory": "1Gi"}))
    (need,) = needs(story)
    assert dict(need.demand) == {"cpu": 3000, "memory": 2**31}
    assert need.where.node_selector == (("pool", "a"),)
    assert [one.key for one in need.where.tolerations] == ["team"]


def test_no_need_asks_for_more_cpu_than_a_node_has():
    story = full(cpu=16)
    story.create(*shares(7, 100, resources={"cpu": 5}))
    assert sorted(dict(need.demand)["cpu"] for need in needs(story)) == [5000, 15000, 15000]


def test_names_last_as_the_queue_moves():
    story = full()
    story.create(*shares(6, 12000))
    before = pending_names(shortage(story).needs)
    story.end("s0", "s1")
    assert len(before) == 3
    assert pending_names(shortage(story).needs).keys() < before.keys()


def test_quota_bounds_what_shares_ask_for():
    story = full()
    set_quota(story.ledger, quota(mib=36000))
    story.create(*shares(20, 12000))
    assert cards(story) == 2


def test_whole_card_pods_beyond_the_quota_are_named():
    story = full()
    set_quota(story.ledger, quota(mib=48000))
    story.create(*(pod(f"w{n}", gpu=1) for n in range(4)))
    assert shortage(story).beyond_quota == {"w2", "w3"}


def test_before_any_card_is_known_a_quota_of_memory_lets_one_workload_ask():
    story = full()
    set_quota(story.ledger, quota(mib=48000))
    story.create(*(pod(f"w{n}", gpu=1, spec={"nodeSelector": {"a": "b"}}) for n in range(3)))
    assert shortage(story).beyond_quota == {"w1", "w2"}


def test_a_gang_that_quota_cannot_hold_asks_for_nothing_and_is_charged_nothing():
    story = full()
    set_quota(story.ledger, quota(mib=36000))
    story.create(*(member(f"m{n}", 4, mib=12000) for n in range(4)))
    assert cards(story) == 0
    story.create(*shares(3, 12000))
    assert cards(story) == 2


def test_a_gang_asks_once_it_is_complete_and_counts_the_room_on_shared_cards():
    story = Story(node("n", card()))
    story.create(pod("neighbour", mib=12000), *(member(f"m{n}", 5, mib=12000) for n in range(4)))
    assert cards(story) == 0
    story.create(member("m4", 5, mib=12000))
    assert cards(story) == 2
    assert story.ledger.bookings.keys() == {"neighbour"}


def test_a_gang_also_asks_for_the_idle_cards_that_it_would_take():
    """Or an autoscaler would give those to the stand-ins of its other members."""
    story = Story(node("n", card()))
    story.create(*(member(f"m{n}", 4, mib=12000) for n in range(4)))
    assert cards(story) == 2


def test_a_preemptor_asks_for_nothing():
    story = full()
    story.create(pod("urgent", mib=100, spec={"priority": 10}))
    assert story.evicted == ["filler"]
    assert cards(story) == 0


def test_a_share_that_names_its_card_asks_for_nothing():
    story = full("n", card("GPU-a"))
    story.create(pod("pinned", mib=100, annotations={"nvidia.com/use-gpuuuid": "GPU-a"}))
    assert cards(story) == 0


def test_nothing_is_asked_for_while_no_verdict_can_be_trusted():
    story = full()
    story.create(*shares(1, 100))
    story.scheduler.stall("The bus is away.")
    assert cards(story) == 0


def test_an_instance_type_whose_cards_are_too_small_is_ruled_out():
    small = node("small", card(memory=16000, model="T4"), labels={INSTANCE_TYPE: "t4"})
    story = Story(small, node("large", card(), labels={INSTANCE_TYPE: "l4"}))
    story.create(*shares(2, 20000))
    (need,) = needs(story)
    ((rule,),) = [term.match_expressions for term in need.where.node_affinity.node_selector_terms]
    assert (rule.key, rule.operator, rule.values) == (INSTANCE_TYPE, "NotIn", ("t4",))


def test_replicas_that_keep_apart_ask_for_a_node_each():
    story = full()
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    story.create(*shares(3, 100, labels={"a": "b"}, spec={"affinity": apart}))
    assert [need.where.apart_by for need in needs(story)] == [("kubernetes.io/hostname",)] * 3


def test_from_zero_one_card_is_asked_for_unless_such_a_node_is_remembered():
    story = Story(node("n", card(), card(), labels={"pool": "a"}))
    machines = Machines(story.ledger)
    machines.remember("n")
    story.ledger.forget_agent("n")
    story.create(*shares(9, 12000, spec={"nodeSelector": {"pool": "a"}}))
    assert cards(story) == 1
    assert cards(story, machines) == 5
