"""Stories of the scheduling core: order, waking, starvation, hard pods and writes."""

import pytest

from gpubus_allocator.placement import budget
from gpubus_allocator.scheduling.long_searches import SEARCH_AGAIN_SECONDS
from gpubus_allocator.scheduling.reservations import CONFIRMATION_SECONDS
from gpubus_allocator.scheduling.starvation import FIRST_RESERVATION_SECONDS
from gpubus_allocator.scheduling.writes import THROTTLED_SECONDS, Failure
from tests.allocator.builders import card, container, hard_pod, node, pod
from tests.allocator.story import EXTENDED, PATIENCE_SECONDS, Story, affinity, owned, ranked

NEVER = {"preemptionPolicy": "Never"}


def test_priority_then_age():
    story = Story(node("n", card()))
    story.create(pod("tenant", gpu=1))
    for name, priority, mib in [("old", 0, 20000), ("young", 0, 20001), ("urgent", 9, 20002)]:
        assert story.create(ranked(name, priority, mib=mib, spec=NEVER)) == []
    freed = [story.end(name) for name in ("tenant", "urgent", "old")]
    assert freed == [["urgent"], ["old"], ["young"]]


@pytest.mark.parametrize("entrance", [{}, EXTENDED, {"nodeName": "n"}])
@pytest.mark.parametrize("ahead_by", ["priority", "age"])
def test_a_freed_card_goes_to_the_first_in_line_on_any_entrance(entrance, ahead_by):
    story = Story(node("n", card()))
    story.create(pod("tenant", gpu=1))
    first = ranked("first", 9 * (ahead_by == "priority"), gpu=1, spec=entrance | NEVER)
    backlog = [pod(f"backlog-{n}", gpu=1) for n in range(20)]
    story.create(*([*backlog, first] if ahead_by == "priority" else [first, *backlog]))
    bound = story.end("tenant")
    if entrance is EXTENDED:
        assert (story.wait(10), story.pods["first"].status.nominated_node_name) == ([], "n")
        assert story.filter("first", "n") == "n"
        bound = story.bind("first")
    assert bound == ["first"]


def test_a_pod_of_kube_schedulers_does_not_jump_the_queue():
    story = Story(node("n", card()))
    story.create(pod("tenant", gpu=1), pod("old", gpu=1), pod("young", gpu=1, spec=EXTENDED))
    story.scheduler.forget("tenant", story.now)
    assert story.filter("young", "n").reason == "cards_in_use"
    assert story.node_of("old") == "n"


def test_kube_scheduler_narrows_the_choice():
    story = Story(node("a", card()), node("b", card()), node("c", card()))
    story.create(pod("p", gpu=1, spec=EXTENDED))
    assert story.pods["p"].status.nominated_node_name == "a"
    assert story.filter("p", "c") == "c"
    assert story.create(pod("direct", gpu=1)) == ["direct"]
    assert (story.bind("p"), story.node_of("p"), story.node_of("direct")) == (["p"], "c", "a")


def test_room_that_kube_scheduler_does_not_take_up_goes_to_others():
    story = Story(node("n", card()))
    assert story.create(pod("p", gpu=1, spec=EXTENDED), pod("next", gpu=1)) == []
    assert story.wait(CONFIRMATION_SECONDS + 1) == ["next"]
    assert (story.state("p"), story.pods["p"].status.nominated_node_name) == ("BACKOFF", "")
    story.end("next")
    assert story.filter("p", "n") == "n"


def test_a_card_that_fails_while_reserved_is_not_confirmed():
    story = Story(node("n", card("GPU-a")))
    story.create(pod("p", gpu=1, spec=EXTENDED))
    story.fail("n", "GPU-a")
    assert story.filter("p", "n").reason == "cards_unhealthy"


def test_a_release_tries_only_pods_that_it_could_satisfy():
    story = Story(node("n", card()), node("full", card(), labels={"a": "b"}))
    elsewhere = {"nodeSelector": {"a": "b"}}
    story.create(
        pod("filler", gpu=1, spec=elsewhere), pod("large", mib=20000), pod("small", mib=4000)
    )
    for n in range(200):
        story.create(
            pod(f"too-big-{n}", mib=5000 + n),
            pod(f"elsewhere-{n}", mib=1 + n, spec=elsewhere),
            pod(f"alike-{n}", mib=3000, labels={"index": str(n)}),
        )
    story.attempts = 0
    assert story.end("small") == ["alike-0"]
    assert story.attempts == 2


def test_a_pod_is_not_stuck_behind_a_twin_that_is_repelled():
    story = Story(node("n", card()))
    assert story.create(
        pod("touchy", spec=affinity("podAntiAffinity", a="b")),
        pod("repelled", mib=1, labels={"a": "b"}),
        pod("welcome", mib=1, labels={"a": "c"}),
    ) == ["touchy", "welcome"]
    assert story.end("touchy") == ["repelled"]


def test_pods_elsewhere_wake_a_pod_whose_rules_are_about_them():
    zone = {"labels": {"zone": "z"}}
    story = Story(node("gpu", card(), **zone), node("other", card(memory=1), **zone))
    story.create(pod("foe", labels={"is": "foe"}, spec={"nodeName": "other"}))
    story.create(
        pod("apart", mib=10, spec=affinity("podAntiAffinity", "zone", **{"is": "foe"})),
        pod("near", mib=10, spec=affinity("podAffinity", "zone", **{"is": "friend"})),
    )
    assert (story.why("apart").reason, story.why("near").reason) == (
        *("own_anti_affinity", "pod_affinity"),
    )
    assert story.end("foe") == ["apart"]
    assert story.create(pod("friend", labels={"is": "friend"}, spec={"nodeName": "other"})) == [
        "near"
    ]


@pytest.mark.parametrize("job_seconds", [80, 8 * FIRST_RESERVATION_SECONDS, 100_000])
def test_small_pods_cannot_starve_an_eight_card_pod(job_seconds):
    story = Story(node("n", card(count=8)))
    running = story.create(*(pod(f"small-{n}", gpu=1) for n in range(8)))
    story.create(pod("large", gpu=8))
    for step in range(100):
        running += story.create(pod(f"later-{step}", gpu=1)) + story.wait(job_seconds / 8)
        running += story.end(running.pop(0))
        if "large" in running:
            break
    assert running == ["large"]
    assert not story.ledger.reservations


def withheld_seconds(story, days):
    """For how long a small pod had to wait, while one came and went every ten minutes."""
    waited = 0
    for n in range(days * 144):
        if not story.create(pod(f"small-{n}", gpu=1)):
            waited += 600
        story.now += 600
        story.run()
        story.end(f"small-{n}")
    return waited


def test_nothing_is_withheld_on_a_node_that_a_service_never_leaves():
    story = Story(node("n", card(count=8)))
    story.create(owned(pod("service", gpu=1)), pod("large", gpu=8))
    assert withheld_seconds(story, days=7) == 0


def test_a_job_that_never_ends_is_waited_for_once():
    story = Story(node("n", card(count=8)))
    story.create(pod("for-ever", gpu=1), pod("large", gpu=8))
    assert withheld_seconds(story, days=7) == FIRST_RESERVATION_SECONDS


def test_only_the_cards_that_a_starving_pod_needs_are_reserved():
    story = Story(node("n", card(count=4)))
    story.create(*(pod(name, gpu=1) for name in "abcd"), pod("pair", gpu=2))
    story.wait(PATIENCE_SECONDS)
    story.create(pod("small", gpu=1), pod("smaller", mib=1))
    assert story.end("a") == []
    assert story.why("small").reason == "cards_in_use"
    (awaited,) = story.ledger.reservations["pair"].awaits
    assert story.end(min({*"bcd"} - {awaited})) == ["pair"]
    assert story.end(awaited) == ["small"]


def test_a_pod_that_goes_first_takes_reserved_room():
    story = Story(node("n", card(count=2)))
    story.create(pod("a", gpu=1), pod("b", gpu=1), pod("pair", gpu=2))
    story.wait(PATIENCE_SECONDS)
    story.end("a")
    assert story.create(pod("behind", gpu=1)) == []
    assert story.why("behind").reason == "held"
    assert story.create(ranked("urgent", 1, gpu=1, spec=NEVER)) == ["urgent"]


def test_nothing_is_reserved_for_a_pod_that_could_never_fit():
    story = Story(node("n", card(count=2)))
    story.create(pod("brief", gpu=2), pod("absurd", gpu=3), pod("small", gpu=1))
    story.wait(1000)
    assert story.end("brief") == ["small"]


def test_nine_containers_that_fit_no_node_wait_with_a_reason():
    story = Story(node("n", card(count=8), count=150))
    sizes = [8001 + 500 * n // 8 for n in range(9)]
    story.create(pod("p", *(container(f"c{n}", gpu=2, mib=mib) for n, mib in enumerate(sizes))))
    story.wait(5)
    assert story.why("p").reason == "no_arrangement"


def test_hard_pods_hold_up_no_plain_one(monkeypatch):
    monkeypatch.setattr(budget, "SEARCH_UNITS", 10 * budget.ATTEMPT_UNITS)
    story = Story(node("n", card(count=8)))
    hard = [hard_pod(f"hard-{n}") for n in range(100)]
    assert story.create(*hard, pod("plain", mib=1)) == ["plain"]
    assert story.attempts <= 3
    story.wait(5)
    assert {story.why(f"hard-{n}").reason for n in range(100)} == {"search_limit"}
    story.attempts = 0
    story.wait(SEARCH_AGAIN_SECONDS / 2)
    assert story.attempts == 0


def test_one_namespace_cannot_use_all_the_time():
    story = Story(node("n", card(count=8)))
    story.create(*(hard_pod(f"hard-{n}", variant=n) for n in range(200)))
    searched = [one for one in story.scheduler.queue.set_aside if one.budget.used_before]
    assert len(searched) <= 5
    other = pod("other", container("a", mib=1), container("b", mib=1), namespace="other")
    assert story.create(other) == ["other"]


def test_a_long_search_goes_on_until_it_finds_the_one_node_that_fits():
    tight = [
        node(f"tight-{n}", card(memory=12000, count=2), card(memory=1000 + n)) for n in range(400)
    ]
    story = Story(*tight, node("z-roomy", card(memory=12000, count=3)))
    sizes = [5501, 5502, 5503, 5504, 5505]
    wanted = pod("p", *(container(f"c{n}", mib=mib) for n, mib in enumerate(sizes)))
    assert story.create(wanted) == []
    assert (story.wait(10), story.node_of("p")) == (["p"], "z-roomy")


@pytest.mark.parametrize("failure", [Failure.THROTTLED, Failure.REFUSED])
def test_a_write_that_failed_is_decided_afresh(failure):
    story = Story(node("n", card("GPU-a"), card("GPU-b")))
    story.failures["p"] = failure
    assert story.create(pod("p", gpu=1)) + story.wait(12) == []
    story.fail("n", "GPU-a")
    story.failures.clear()
    assert story.wait(10 + THROTTLED_SECONDS) == ["p"]
    assert story.gpus_of("p") == {"GPU-b"}


def test_no_card_is_given_out_while_verdicts_cannot_be_trusted():
    story = Story(node("n", card()))
    story.scheduler.stall("Health is away.")
    assert story.create(pod("p", gpu=1), pod("no-card", cpu=1)) == ["no-card"]
    assert story.why("p").message == "no card is given out for now. Health is away."
    story.scheduler.stall("")
    assert story.run() == ["p"]


@pytest.mark.parametrize("kind", ["ReplicaSet", "StatefulSet"])
@pytest.mark.parametrize(("nodes", "expected"), [(1, (1, 2)), (3, (2, 2))])
def test_replicas_do_not_all_share_a_card_or_a_node(kind, nodes, expected):
    story = Story(node("n", card(count=2), count=nodes))
    names = story.create(*(owned(pod(f"r{n}", mib=1000), kind) for n in range(4)))
    gpus = set().union(*map(story.gpus_of, names))
    assert (len(set(map(story.node_of, names))), len(gpus)) == expected


def test_replicas_that_ask_for_packing_get_it():
    policies = {f"hami.io/{level}-scheduler-policy": "binpack" for level in ("node", "gpu")}
    story = Story(node("n", card(count=2), count=2))
    names = story.create(*(owned(pod(f"r{n}", mib=1, annotations=policies)) for n in range(4)))
    assert len(set().union(*map(story.gpus_of, names))) == 1
