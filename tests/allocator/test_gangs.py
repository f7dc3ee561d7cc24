"""Stories of gangs, and of their topology."""

import msgspec
import pytest

from gpubus_allocator.ledger.gangs import Declaration
from gpubus_allocator.scheduling.gangs import PARTLY_BOUND_SECONDS
from gpubus_allocator.scheduling.reservations import CONFIRMATION_SECONDS, REPLACEMENT_SECONDS
from gpubus_allocator.scheduling.writes import Failure
from tests.allocator.builders import card, make_ledger, node, plan, pod, quota, set_quota, statuses
from tests.allocator.story import EXTENDED, PATIENCE_SECONDS, Story, member, owned, ranked

LWS = "leaderworkerset.sigs.k8s.io"
CLIQUE = "nvidia.com/gpu.clique"


def gang(size, name="g", members=None, **fields):
    return [member(f"{name}{n}", size, name, **fields) for n in range(members or size)]


def names(size, name="g"):
    return [f"{name}{n}" for n in range(size)]


def test_all_start_or_nothing_is_held():
    story = Story(node("train", card(count=8), count=4))
    story.create(pod("tenant", gpu=1))
    assert story.create(*gang(4, gpu=8)) == []
    assert story.why("g2").message.startswith(
        "3 of 4 members fit; the fourth needs 8 whole cards, and train-0 has 7"
    )
    assert story.create(pod("meanwhile", gpu=8)) == ["meanwhile"]
    assert story.end("meanwhile") == []
    assert sorted(story.end("tenant")) == names(4)


def test_one_that_is_short_of_members_says_so_and_holds_nothing():
    story = Story(node("n", card(count=3)))
    first, second, third = gang(3, gpu=1)
    assert story.create(first, second) + story.wait(100) == []
    assert story.why("g0").message == "its gang has 2 of the 3 members that it needs to start"
    assert not story.ledger.reservations
    assert sorted(story.create(third)) == names(3)


@pytest.mark.parametrize(
    ("fields", "group", "spec"),
    [
        (
            {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
            "scheduling.x-k8s.io",
            {"minMember": 2},
        ),
        (
            {"annotations": {"scheduling.k8s.io/group-name": "g"}},
            "scheduling.volcano.sh",
            {"minMember": 2},
        ),
        (
            {"spec": {"schedulingGroup": {"podGroupName": "g"}}},
            "scheduling.k8s.io",
            {"schedulingPolicy": {"gang": {"minCount": 2}}},
        ),
        (
            {
                "labels": {f"{LWS}/name": "g", f"{LWS}/group-key": "k"},
                "annotations": {f"{LWS}/size": "2"},
            },
            "leaderworkerset.x-k8s.io",
            {"startupPolicy": "LeaderCreated"},
        ),
    ],
)
def test_declared_by_an_object(fields, group, spec):
    story = Story(node("n", card(count=2)))
    assert story.create(pod("a", gpu=1, **fields)) == []
    assert f"g ({group}) does not exist" in story.why("a").message
    declaration = msgspec.convert({"spec": spec}, Declaration)
    story.scheduler.set_declaration((group, "default", "g"), declaration)
    assert (story.run(), story.why("a").reason) == ([], "gang_incomplete")
    assert story.create(pod("b", gpu=1, **fields)) == ["a", "b"]


def test_a_leader_whose_workers_come_later_does_not_wait_for_them():
    story = Story(node("n", card()))
    declaration = msgspec.convert({"spec": {"startupPolicy": "LeaderReady"}}, Declaration)
    story.scheduler.set_declaration(("leaderworkerset.x-k8s.io", "default", "g"), declaration)
    labels, size = {f"{LWS}/name": "g", f"{LWS}/group-key": "k"}, {f"{LWS}/size": "2"}
    assert story.create(pod("leader", gpu=1, labels=labels, annotations=size)) == ["leader"]


def test_kueues_pod_groups_count_once_their_gates_are_gone():
    group = {"labels": {"kueue.x-k8s.io/pod-group-name": "g"}}
    group["annotations"] = {"kueue.x-k8s.io/pod-group-total-count": "2"}
    story = Story(node("n", card(count=2)))
    gated = pod("b", gpu=1, spec={"schedulingGates": [{"name": "kueue"}]}, **group)
    assert story.create(pod("a", gpu=1, **group), gated) == []
    story.change("b", spec={"scheduling_gates": ()})
    assert story.run() == ["a", "b"]


def test_members_may_differ_and_hold_shares_and_the_surplus_follows():
    story = Story(node("n", card(count=3)))
    members = [member("share", 3, mib=1000), member("launcher", 3, cpu=1), member("pair", 3, gpu=2)]
    assert sorted(story.create(*members)) == ["launcher", "pair", "share"]
    assert story.create(member("extra", 3, mib=1000), member("spare", 3, gpu=1)) == ["extra"]
    assert story.end("extra", "share") == ["spare"]


def test_the_small_members_alone_may_make_the_minimum():
    story = Story(node("n", card(count=2)))
    bound = story.create(member("large", 2, gpu=2), member("a", 2, gpu=1), member("b", 2, gpu=1))
    assert sorted(bound) == ["a", "b"]


def test_no_member_is_bound_until_kube_scheduler_has_accepted_its_own():
    story = Story(node("n", card(count=3)))
    theirs = gang(3, members=2, gpu=1, spec=EXTENDED)
    assert story.create(*theirs, member("direct", 3, gpu=1)) == []
    assert (story.filter("g0", "n"), story.bind("g0")) == ("n", False)
    assert story.filter("g1", "n") == "n"
    assert sorted(story.bind("g0") + story.bind("g1")) == ["direct", "g0", "g1"]


def test_nothing_stays_held_if_kube_scheduler_refuses_a_member():
    story = Story(node("n", card(count=2)))
    story.create(member("theirs", 2, gpu=1, spec=EXTENDED), member("direct", 2, gpu=1))
    assert story.create(pod("other", gpu=2)) + story.wait(CONFIRMATION_SECONDS + 1) == ["other"]


def test_two_gangs_do_not_deadlock():
    story = Story(node("n", card(count=4)))
    interleaved = [
        one for pair in zip(gang(3, "a", gpu=1), gang(3, "b", gpu=1), strict=True) for one in pair
    ]
    bound = [name for one in interleaved for name in story.create(one)]
    assert sorted(bound) == names(3, "a")
    assert sorted(story.end(*bound)) == names(3, "b")


def test_two_gangs_do_not_each_get_half_of_a_quota():
    story = Story(node("n", card(count=8)))
    set_quota(story.ledger, quota(mib=4 * 24000))
    pairs = zip(gang(3, "a", gpu=1), gang(3, "b", gpu=1), strict=True)
    bound = story.create(*(one for pair in pairs for one in pair))
    assert (sorted(bound), story.why("b0").reason) == (names(3, "a"), "quota_exceeded")
    assert sorted(story.end(*bound)) == names(3, "b")


def test_small_pods_cannot_starve_a_gang():
    story = Story(node("n", card(count=2), count=3))
    running = story.create(*(pod(f"small-{n}", gpu=1) for n in range(6)))
    story.create(*gang(3, gpu=2))
    for step in range(10):
        running += story.create(pod(f"later-{step}", gpu=1)) + story.wait(PATIENCE_SECONDS)
        running += story.end(running.pop(0))
        if "g0" in running:
            break
    assert sorted(running) == names(3)


def test_it_preempts_as_a_whole_or_not_at_all():
    story = Story(node("n", card(), count=3))
    story.create(pod("a", gpu=1), pod("b", gpu=1), ranked("guard", 9, gpu=1))
    story.create(*gang(3, "big", priority=1, gpu=1))
    assert story.evicted == []
    story.create(*gang(2, priority=1, gpu=1), pod("backlog", gpu=1))
    assert (sorted(story.evicted), story.end("a")) == (["a", "b"], [])
    assert sorted(story.end("b")) == names(2)


def test_a_gangs_room_is_kept_across_a_change_of_leader():
    story = Story(node("n", card(), count=2))
    story.create(pod("a", gpu=1), pod("b", gpu=1))
    story.create(ranked("older", 1, gpu=1, spec={"preemptionPolicy": "Never"}))
    story.create(*gang(2, priority=1, gpu=1)), story.wait(1), story.end("a")
    story.new_leader()
    assert (story.run(), sorted(story.end("b"))) == ([], names(2))


def test_no_victim_of_a_gang_is_spare():
    story = Story(node("n", card()))
    story.create(pod("large", mib=18000), pod("small", mib=6000))
    story.create(*gang(2, priority=1, mib=6000))
    assert story.evicted == ["large"]


def test_as_a_victim_it_loses_its_surplus_first_and_then_goes_whole():
    story = Story(node("n", card(), count=4))
    story.create(*gang(3, members=4, gpu=1))
    story.create(ranked("first", 1, gpu=1))
    assert story.evicted == ["g3"]
    story.create(ranked("second", 1, gpu=1))
    assert sorted(story.evicted) == names(4)


def test_a_gang_counts_as_all_its_members_when_victims_are_chosen():
    story = Story(node("n", card(), count=4))
    story.create(pod("a", mib=12000), pod("b", mib=12000))
    story.create(*gang(3, gpu=1))
    story.create(ranked("urgent", 1, gpu=1))
    assert sorted(story.evicted) == ["a", "b"]


def test_after_a_refused_binding_the_rest_is_completed():
    story = Story(node("n", card(count=2)))
    story.failures["g1"] = Failure.REFUSED
    assert story.create(*gang(2, gpu=1), pod("stranger", gpu=1)) + story.wait(20) == ["g0"]
    story.failures.clear()
    assert (story.wait(11), story.evicted) == (["g1"], [])


@pytest.mark.parametrize("failover", [False, True])
def test_a_part_that_cannot_be_completed_is_let_go(failover):
    story = Story(node("n", card(count=2)))
    story.failures["g1"] = Failure.REFUSED
    story.create(*gang(2, gpu=1))
    if failover:
        story.new_leader(), story.run()
    story.wait(PARTLY_BOUND_SECONDS - 1)
    assert story.evicted == []
    story.wait(2)
    assert story.evicted == ["g0"]


def test_a_new_leader_completes_half_a_gang_before_older_pods():
    story = Story(node("n", card(count=2)))
    story.create(pod("tenant", gpu=2)), story.create(pod("older", gpu=1, cpu=1))
    story.change("older", spec={"scheduling_gates": ("g",)})
    story.failures["g1"] = Failure.REFUSED
    story.create(*gang(2, gpu=1)), story.end("tenant")
    story.change("older", spec={"scheduling_gates": ()})
    story.failures.clear()
    story.new_leader()
    assert story.run() == ["g1"]


def test_a_member_lost_to_a_failed_card_has_its_place_kept():
    story = Story(node("n", card("GPU-a"), card("GPU-b"), card("GPU-c")))
    story.create(*gang(2, gpu=1))
    story.fail("n", *story.gpus_of("g1"))
    story.end("g1")
    assert story.create(pod("stranger", gpu=1)) == []
    assert story.create(member("replacement", 2, gpu=1)) == ["replacement"]


@pytest.mark.parametrize("because", ["time", "the gang has gone"])
def test_a_kept_place_is_given_up(because):
    story = Story(node("n", card(count=2)))
    story.create(*gang(2, gpu=1), pod("stranger", gpu=1))
    assert story.end("g1") == []
    bound = story.wait(REPLACEMENT_SECONDS + 1) if because == "time" else story.end("g0")
    assert (bound, story.ledger.reservations) == (["stranger"], {})


def test_members_that_have_succeeded_count_but_not_for_another_job():
    story = Story(node("n", card(count=2)))
    story.create(*(owned(one, "Job") for one in gang(2, gpu=1)))
    (
        story.change("g0", status={"phase": "Succeeded"}),
        story.change("g1", status={"phase": "Failed"}),
    )
    assert story.create(owned(member("again", 2, gpu=1), "Job")) == ["again"]
    story.change("again", status={"phase": "Succeeded"})
    assert story.create(owned(member("next-run", 2, gpu=1), "Job", uid="another")) == []


def racks(label, *sizes):
    return [
        node(
            f"r{rack}",
            card(),
            count=size,
            labels={label: f"r{rack}", "topology.kubernetes.io/zone": "ab"[rack // 2]},
        )
        for rack, size in enumerate(sizes)
    ]


def racks_used(story, bound):
    return sorted({story.node_of(name)[:2] for name in bound})


@pytest.mark.parametrize(
    ("size", "used"), [(2, ["r1"]), (3, ["r2"]), (5, ["r0"]), (8, ["r0", "r1"]), (7, ["r2", "r3"])]
)
def test_by_default_the_tightest_domain_and_the_smallest_that_fits(size, used):
    story = Story(*racks(CLIQUE, 6, 2, 3, 4))
    assert racks_used(story, story.create(*gang(size, gpu=1))) == used


@pytest.mark.parametrize(("wish", "starts"), [("require", False), ("prefer", True)])
def test_a_label_can_be_required_or_preferred(wish, starts):
    story, annotations = Story(*racks("rack", 2, 3)), {f"gpubus.dev/{wish}-topology": "rack"}
    bound = story.create(*gang(3, "a", gpu=1, annotations=annotations))
    assert racks_used(story, bound) == ["r1"]
    story.end(*bound)
    assert bool(story.create(*gang(4, gpu=1, annotations=annotations))) == starts
    assert starts or story.why("g0").message.startswith("3 of 4 members fit with one value of rack")


def test_replacements_and_surplus_members_stay_in_the_required_domain():
    story, rack = Story(*racks("rack", 2, 3)), {"gpubus.dev/require-topology": "rack"}
    assert racks_used(story, story.create(*gang(2, gpu=1, annotations=rack))) == ["r0"]
    assert story.create(member("surplus", 2, gpu=1, annotations=rack)) == []
    assert racks_used(story, story.end("g0")) == ["r0"]


def test_it_preempts_within_one_required_domain():
    story, rack = Story(*racks("rack", 2, 2)), {"gpubus.dev/require-topology": "rack"}
    story.create(*(pod(name, gpu=1) for name in "abc"), ranked("guard", 0, gpu=1))
    story.create(*gang(2, priority=1, gpu=1, annotations=rack))
    assert len(story.evicted) == 2
    assert len(racks_used(story, story.evicted)) == 1


def test_plan_places_a_gang_whole_or_not_at_all():
    ledger = make_ledger(node("n", card(count=3)))
    too_large, fitting = gang(4, "a", gpu=1), gang(2, "b", gpu=1)
    results = plan(ledger, fitting[0], pod("between", gpu=2), *too_large, fitting[1])
    assert statuses(results) == ["placed", *["pending"] * 5, "placed"]
    assert (len(ledger.bookings), ledger.reservations) == (2, {})
