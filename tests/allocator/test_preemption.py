"""Stories of preemption."""

import pytest
from msgspec.structs import replace

from gpubus_allocator.queries.explanation import explain_pod
from gpubus_allocator.scheduling.reservations import OVERDUE_SECONDS
from tests.allocator.builders import DEFAULTS, card, container, make_ledger, node, plan, pod
from tests.allocator.story import EXTENDED, Story, affinity, mig_card, ranked

GRACE_SECONDS = 30


def on(gpu):
    return {"nvidia.com/use-gpuuuid": gpu}


@pytest.mark.parametrize(
    ("device", "resources"),
    [
        (card(), {"nvidia.com/gpu": 1}),
        (card(), {"nvidia.com/gpumem": 13000}),
        (card(), {"nvidia.com/gpumem-percentage": 60}),
        (card(), {"nvidia.com/gpumem": 1, "nvidia.com/gpucores": 60}),
        (card(), {"nvidia.com/gpumem": 1, "cpu": 3}),
        (card(), {"nvidia.com/gpumem": 1, "memory": "3Gi"}),
        (mig_card("a", 40), {"nvidia.com/mig-4g.40gb": 1}),
        ({"model": "Ascend310P"}, {"huawei.com/Ascend310P-memory": 12000}),
    ],
)
def test_a_pod_makes_way_for_whatever_is_short(device, resources):
    story = Story(node("n", device, cpu=4, memory="4Gi"))
    story.create(pod("batch", container("app", resources)))
    assert story.create(pod("urgent", container("app", resources), spec={"priority": 1})) == []
    assert story.evicted == ["batch"]
    assert story.end("batch") == ["urgent"]


@pytest.mark.parametrize("spec", [{"priority": 5}, {"priority": 9, "preemptionPolicy": "Never"}])
def test_no_victim_of_equal_priority_and_none_for_a_pod_that_never_preempts(spec):
    story = Story(node("n", card()), node("small", card(memory=1)))
    story.create(ranked("low", 0, mib=1), ranked("tenant", 5, mib=24000))
    story.create(pod("p", mib=24000, spec=spec))
    assert story.evicted == []


def test_an_operator_can_turn_it_off():
    story = Story(node("n", card()), policies=replace(DEFAULTS.policies, preemption=False))
    story.create(pod("batch", gpu=1), ranked("urgent", 1, gpu=1))
    assert story.create(ranked("later", 2, gpu=1)) == story.evicted == []


def test_neighbours_on_other_cards_are_left_alone():
    story = Story(node("n", card("GPU-a"), card("GPU-b")))
    story.create(ranked("guard", 9, mib=16000, annotations=on("GPU-a")))
    story.create(ranked("useless", 0, mib=8000, annotations=on("GPU-a")))
    story.create(ranked("small", 1, mib=4000), ranked("large", 1, mib=20000))
    story.create(ranked("urgent", 5, mib=16000))
    assert story.evicted == ["large"]


def test_the_lowest_priority_goes_before_the_fewest_and_the_fewest_before_the_youngest():
    def victims(*tenants):
        story = Story(node("n", card(), count=3))
        for name, priority, mib in tenants:
            story.create(ranked(name, priority, mib=mib))
        story.create(ranked("urgent", 9, gpu=1))
        return sorted(story.evicted)

    pair = [("a", 0, 12000), ("b", 0, 12000)]
    assert victims(("x", 1, 24000), *pair, ("y", 1, 24000)) == ["a", "b"]
    assert victims(("x", 0, 24000), ("y", 1, 24000), *pair) == ["x"]
    assert victims(("x", 0, 24000), ("y", 0, 24000), ("z", 0, 24000)) == ["z"]


@pytest.mark.parametrize("rule", ["port", "theirs", "ours"])
def test_a_pod_that_is_in_the_way_by_a_rule_goes_too(rule):
    ports = {"ports": [{"hostPort": 80}]} if rule == "port" else {}
    theirs = affinity("podAntiAffinity", app="urgent") if rule == "theirs" else {}
    ours = affinity("podAntiAffinity", app="foe") if rule == "ours" else {}
    story = Story(node("n", card()))
    story.create(pod("foe", container(mib=1) | ports, labels={"app": "foe"}, spec=theirs))
    story.create(pod("bystander", mib=1), pod("large", mib=20000))
    urgent = container(mib=20000) | ports
    story.create(pod("urgent", urgent, labels={"app": "urgent"}, spec=ours | {"priority": 1}))
    assert sorted(story.evicted) == ["foe", "large"]


def test_nobody_goes_unless_that_would_be_enough():
    story = Story(node("n", card(count=2), cpu=4))
    story.create(ranked("guard", 9, gpu=1, cpu=3), pod("batch", gpu=1))
    story.create(ranked("cards", 1, gpu=2), ranked("cpu", 1, gpu=1, cpu=2))
    story.create(ranked("elsewhere", 1, gpu=1, spec={"nodeSelector": {"a": "b"}}))
    assert story.evicted == []


def test_a_disruption_budget_is_never_broken():
    story = Story(node("n", card(count=3)))
    story.create(*(pod(name, gpu=1, labels={"app": "web"}) for name in "ab"))
    story.create(ranked("unprotected", 3, gpu=1))
    story.budget(0, app="web")
    story.create(ranked("first", 5, gpu=1))
    assert story.evicted == ["unprotected"]
    story.create(ranked("second", 5, gpu=1), ranked("third", 5, gpu=1))
    assert "the PodDisruptionBudget default/pdb forbids" in story.why("second").message
    story.budget(1, app="web")
    assert story.evicted == ["unprotected", "b"]


def test_a_refused_eviction_leads_to_another_victim():
    story = Story(node("n", card(count=2)))
    story.create(pod("old", gpu=1), pod("young", gpu=1))
    story.protected.add("young")
    story.create(ranked("urgent", 1, gpu=1))
    assert (story.evicted, story.end("old")) == (["old"], ["urgent"])


@pytest.mark.parametrize("failover", [False, True])
def test_the_room_is_kept_while_victims_end_and_no_more_are_evicted(failover):
    story = Story(node("n", card(count=2)))
    story.create(pod("a", mib=12000), pod("b", mib=12000), *(pod(n, mib=8000) for n in "cde"))
    story.create(ranked("older", 1, mib=12000, spec={"preemptionPolicy": "Never"}))
    story.create(ranked("urgent", 1, gpu=1), pod("backlog", mib=1))
    story.wait(1)
    assert (
        story.why("urgent").message == "will run on n once these have ended: default/a, default/b"
    )
    if failover:
        story.new_leader()
    assert story.end("a") + story.wait(10) == []
    assert (story.end("b"), sorted(story.evicted)) == (["urgent"], ["a", "b"])


def test_a_preemptor_takes_other_room_that_comes_first():
    story = Story(node("n", card(), count=2))
    story.create(pod("old", gpu=1), pod("young", gpu=1))
    story.create(ranked("urgent", 1, gpu=1), pod("backlog", gpu=1))
    assert (story.evicted, story.end("old")) == (["young"], ["urgent"])
    assert story.end("young") == ["backlog"]


def test_a_pod_that_is_leaving_anyway_saves_an_eviction():
    story = Story(node("n", card(count=2)))
    story.create(ranked("leaving", 9, gpu=1), pod("batch", gpu=1))
    story.change("leaving", metadata={"deletion_timestamp": "soon"})
    story.create(ranked("urgent", 1, gpu=1))
    assert (story.evicted, story.end("leaving")) == ([], ["urgent"])


def test_a_victim_that_never_ends_does_not_block_for_ever():
    story = Story(node("n", card(count=2)))
    story.create(pod("old", gpu=1), pod("young", gpu=1))
    story.create(ranked("urgent", 1, gpu=1))
    story.wait(GRACE_SECONDS + OVERDUE_SECONDS - 1)
    assert story.evicted == ["young"]
    story.wait(2)
    assert (story.evicted, story.end("old")) == (["young", "old"], ["urgent"])


def test_a_reserved_card_that_fails_is_given_up():
    story = Story(node("n", card("GPU-a"), card("GPU-b")))
    story.create(pod("old", gpu=1), pod("young", gpu=1))
    story.create(ranked("urgent", 1, gpu=1))
    story.fail("n", *story.gpus_of("young"))
    assert story.evicted == ["young", "old"]


def test_a_higher_priority_takes_over_the_room_without_a_second_victim():
    story = Story(node("n", card()))
    story.create(pod("batch", gpu=1))
    story.create(ranked("urgent", 1, gpu=1))
    story.create(ranked("critical", 2, gpu=1))
    story.wait(1)
    assert story.pods["urgent"].status.nominated_node_name == ""
    assert (story.evicted, story.end("batch")) == (["batch"], ["critical"])


def test_many_preemptors_take_one_victim_each():
    story = Story(node("n", card(count=8), count=10))
    story.create(*(pod(f"batch-{n}", gpu=1) for n in range(80)))
    story.create(*(ranked(f"urgent-{n}", 1, gpu=1) for n in range(50)))
    assert sorted(story.evicted) == sorted(f"batch-{n}" for n in range(30, 80))
    assert [len(story.end(victim)) for victim in story.evicted] == [1] * 50
    assert story.attempts == 80 + 2 * 50  # Nobody is tried again for another's victim.


@pytest.mark.parametrize("entrance", [EXTENDED, {"nodeName": "n"}])
def test_on_the_other_entrances(entrance):
    story = Story(node("n", card()))
    story.create(pod("batch", gpu=1))
    story.create(pod("backlog", gpu=1), ranked("urgent", 1, gpu=1, spec=entrance))
    assert story.evicted == ["batch"]
    bound = story.end("batch")
    if entrance is EXTENDED:
        bound = story.filter("urgent", "n") and story.bind("urgent")
    assert bound == ["urgent"]


def test_pods_that_cannot_preempt_cost_nothing_while_idle():
    story = Story(node("n", card(count=2)))
    story.create(ranked("guard", 9, gpu=1), pod("low", gpu=1))
    story.create(*(ranked(f"p{n}", 5, gpu=2, mib=20000 + n) for n in range(300)))
    story.attempts = 0
    story.wait(600)
    assert (story.attempts, story.evicted) == (0, [])


def test_explain_and_plan_show_who_would_go():
    batch, urgent = pod("batch", gpu=1), ranked("urgent", 1, gpu=1)
    story = Story(node("n", card()))
    story.create(batch), story.create(urgent)
    told = explain_pod(story.scheduler, story.pods["urgent"])
    assert (told.pod.reason, told.nearest_node, told.in_the_way) == (
        *("preempting", "n", ("default/batch",)),
    )
    victim, preemptor = plan(make_ledger(node("n", card())), batch, urgent)
    assert (victim.status, victim.message) == ("pending", "preempted by default/urgent")
    assert preemptor.message.endswith("(preempts default/batch)")
