"""Places for MIG instances: which are chosen, and how they fare in the core."""

import random
from functools import cache
from itertools import product

import pytest
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.model.devices import MigInstance, mig_devices
from gpubus.model.mig_places import read_place
from gpubus.pods.assignment import read_assignment
from gpubus.pods.preferences import Preferences
from gpubus.simulation.mig_tables import TABLES
from gpubus_allocator.ledger.cards import Price
from gpubus_allocator.metrics import LedgerMetrics
from gpubus_cli.commands.plan import all_healthy
from tests.allocator.builders import (
    card,
    container,
    inventories,
    make_ledger,
    node,
    plan,
    plan_one,
    pod,
    quota,
    set_quota,
    statuses,
)
from tests.allocator.story import Story, member, ranked
from tests.allocator.test_victims_against_brute_force import best_cost, cost, fits_without

MIG_MODE = {"nvidia.com/vgpu-mode": "mig"}
# The A100's placements as NVIDIA's guide prints them: each profile's starts, and its width.
A100 = {
    "1g.5gb": (range(7), 1),
    "1g.5gb+me": (range(7), 1),
    "1g.10gb": ((0, 2, 4, 6), 2),
    "2g.10gb": ((0, 2, 4), 2),
    "3g.20gb": ((0, 4), 4),
    "4g.20gb": ((0,), 4),
    "7g.40gb": ((0,), 8),
}


def a100(uuid="GPU-a", **fields):
    return card(uuid, "40Gi", "NVIDIA A100-SXM4-40GB", mig="on-demand", **fields)


def wants(profile, count=1):
    return {"nvidia.com/mig-" + profile.replace("+", "."): count}


def mig_pod(name, profile, count=1, priority=0, **fields):
    return ranked(name, priority, resources=wants(profile, count), **fields)


def places(containers):
    return [read_place(one.device) for some in containers.values() for one in some]


def positions(allocation):
    assert allocation.status == "placed", allocation.message
    return [place.position for place in places(allocation.containers)]


def held(story, name):
    return places(read_assignment(story.pods[name]).containers)


def cells(profile, start):
    return frozenset(range(start, start + A100[profile][1])) | ({"me"} if "+" in profile else set())


def cells_on(gpu, taken):
    return frozenset().union(*(cells(p.profile, p.start) for p in taken if p.gpu == gpu))


@cache
def full_layouts():
    """Every set of instances that leaves room for no other, by trying each in and out."""
    everything = [(name, start) for name, (starts, _) in A100.items() for start in starts]
    layouts = [(frozenset(), frozenset())]
    for one in everything:
        layouts += [
            (members | {one}, used | cells(*one))
            for members, used in layouts
            if not used & cells(*one)
        ]
    return [members for members, used in layouts if all(used & cells(*one) for one in everything)]


def fits_somehow(profiles, used_by_gpu):
    if not profiles:
        return True
    first = profiles[0]
    return any(
        fits_somehow(profiles[1:], used_by_gpu | {gpu: used | cells(first, start)})
        for (gpu, used), start in product(used_by_gpu.items(), A100[first][0])
        if not used & cells(first, start)
    )


def assert_legal(taken):
    assert all(p.start in A100[p.profile][0] and p.size == A100[p.profile][1] for p in taken)
    for gpu in {place.gpu for place in taken}:
        here = [place for place in taken if place.gpu == gpu]
        assert len(cells_on(gpu, here)) == sum(len(cells(p.profile, p.start)) for p in here)
        assert sum(int(place.profile[0]) for place in here) <= 7  # compute slices


def test_on_an_empty_a100_1g_then_4g_then_2g_all_fit():
    pods = [
        mig_pod(f"p{n}", one) for n, one in enumerate(("1g.5gb", "4g.20gb", "2g.10gb", "1g.5gb"))
    ]
    *placed, last = plan(make_ledger(node("n", a100())), *pods)
    assert [positions(one) for one in placed] == [["1g.5gb@6-6"], ["4g.20gb@0-3"], ["2g.10gb@4-5"]]
    assert (last.status, last.reason) == ("pending", "cards_in_use")


@pytest.mark.parametrize(
    ("model", "memory", "counts"),
    [  # The column "Number of Instances Available" of NVIDIA's guide.
        ("A30", "24Gi", "1g.6gb=4 1g.6gb+me=1 2g.12gb=2 2g.12gb+me=1 4g.24gb=1"),
        ("A100", 40960, "1g.5gb=7 1g.5gb+me=1 1g.10gb=4 2g.10gb=3 3g.20gb=2 4g.20gb=1 7g.40gb=1"),
        ("A100", "80G", "1g.10gb=7 1g.10gb+me=1 1g.20gb=4 2g.20gb=3 3g.40gb=2 4g.40gb=1 7g.80gb=1"),
        ("H100", 81559, "1g.10gb=7 1g.10gb+me=1 1g.20gb=4 2g.20gb=3 3g.40gb=2 4g.40gb=1 7g.80gb=1"),
        ("H100 NVL", 95830, "1g.12gb=7 1g.24gb=4 2g.24gb=3 3g.47gb=2 4g.47gb=1 7g.94gb=1"),
        ("H200", "141Gi", "1g.18gb=7 1g.35gb=4 2g.35gb=3 3g.71gb=2 4g.71gb=1 7g.141gb=1"),
        ("B200", 183359, "1g.23gb=7 1g.45gb=4 2g.45gb=3 3g.90gb=2 4g.90gb=1 7g.180gb=1"),
    ],
)
def test_a_simulated_card_holds_as_many_of_each_profile_as_nvidia_says(model, memory, counts):
    for profile, count in (entry.split("=") for entry in counts.split()):
        ledger = make_ledger(node("n", card("GPU-a", memory, f"NVIDIA {model}", mig="on-demand")))
        found = statuses(plan(ledger, *(mig_pod(f"p{n}", profile) for n in range(8))))
        assert found.count("placed") == int(count), profile


def test_a_fleet_file_names_the_cards_that_it_has_tables_for():
    with pytest.raises(UserError, match=r"no profiles for NVIDIA L4 .* knows A30 \(24Gi\), A100"):
        inventories(node("n", card(mig="on-demand")))
    with pytest.raises(UserError, match="leave out replicas"):
        inventories(node("n", a100(replicas=4)))
    assert {model for model, _ in TABLES} == {"A30", "A100", "H100", "H200", "B200"}


@pytest.mark.parametrize("seed", range(4))
def test_each_position_keeps_the_most_layouts_that_any_would(seed):
    rng, story, running = random.Random(seed), Story(node("n", a100())), []
    for n in range(80):
        profile = rng.choice([*A100, "1g.5gb", "2g.10gb"])
        before = {(p.profile, p.start) for name in running for p in held(story, name)}
        kept = {
            start: sum(before | {(profile, start)} <= layout for layout in full_layouts())
            for start in A100[profile][0]
            if (profile, start) not in before
        }
        if story.create(mig_pod(f"p{n}", profile)):
            running.append(f"p{n}")
            assert kept[held(story, f"p{n}")[0].start] == max(kept.values()) > 0
        else:
            assert not any(kept.values())
            story.end(f"p{n}")
        if running and rng.random() < 0.45:
            story.end(running.pop(rng.randrange(len(running))))


@pytest.mark.parametrize("seed", range(4))
def test_a_pod_is_placed_legally_exactly_if_some_arrangement_exists(seed):
    rng, running, outcomes = random.Random(seed), [], set()
    story = Story(node("n", a100("GPU-a"), a100("GPU-b")))
    for n in range(60):
        asks = [
            (rng.choice(list(A100)), rng.choice([1, 1, 2, 3])) for _ in range(rng.randint(1, 3))
        ]
        apps = [container(f"c{i}", wants(*ask)) for i, ask in enumerate(asks)]
        profiles = sorted((name for name, count in asks for _ in range(count)), reverse=True)
        taken = [place for name in running for place in held(story, name)]
        possible = fits_somehow(profiles, {gpu: cells_on(gpu, taken) for gpu in ("GPU-a", "GPU-b")})
        outcomes.add(possible)
        assert bool(story.create(pod(f"p{n}", *apps)) + story.wait(2)) == possible
        if possible:
            running.append(f"p{n}")
            assert sorted((p.profile for p in held(story, f"p{n}")), reverse=True) == profiles
            assert_legal(taken + held(story, f"p{n}"))
        else:
            assert story.why(f"p{n}").reason != "search_limit"
            story.end(f"p{n}")
        if running and rng.random() < 0.4:
            story.end(running.pop(rng.randrange(len(running))))
    assert outcomes == {True, False}


def test_memory_gets_the_smallest_profile_that_really_holds_it():
    def given(mib):
        return plan_one(make_ledger(node("n", a100())), pod("p", mib=mib, annotations=MIG_MODE))

    assert positions(given(4864)) == ["1g.5gb@6-6"]
    assert positions(given(5000)) == ["1g.10gb@6-7"]  # The name overstates what 1g.5gb has.
    assert positions(given(19000)) == ["3g.20gb@4-7"]
    assert given(40500).reason == "mig_too_small"
    assert plan_one(make_ledger(node("n", a100())), pod("p", gpu=1)).status == "pending"


def test_a_count_of_gpus_means_different_gpus_and_a_count_of_a_profile_does_not():
    fleet = node("n", a100("GPU-a"), a100("GPU-b"))
    two = plan_one(make_ledger(fleet), pod("p", gpu=2, mib=4000, annotations=MIG_MODE))
    assert {place.gpu for place in places(two.containers)} == {"GPU-a", "GPU-b"}
    packed = plan_one(make_ledger(fleet), mig_pod("p", "1g.5gb", 3))
    assert {(place.gpu, place.start) for place in places(packed.containers)} == {
        ("GPU-a", start) for start in (4, 5, 6)
    }
    three = plan_one(make_ledger(fleet), pod("p", gpu=3, mib=4000, annotations=MIG_MODE))
    assert three.reason == "no_arrangement"


def test_pods_fill_one_gpu_first_unless_they_ask_to_be_spread():
    def gpus_used(**annotations):
        ledger = make_ledger(node("n", a100("GPU-a"), a100("GPU-b")))
        pods = [mig_pod(f"p{n}", "1g.5gb", annotations=annotations) for n in range(7)]
        return [places(one.containers)[0].gpu for one in plan(ledger, *pods)]

    assert set(gpus_used()) == {"GPU-a"}
    assert len(set(gpus_used(**{"hami.io/gpu-scheduler-policy": "spread"})[:2])) == 2


def test_a_full_node_is_searched_within_the_limit():
    def outcome(*apps):
        fleet = node("n", a100(None, count=8), card("GPU-whole", count=1), card("GPU-other"))
        return plan_one(make_ledger(fleet), pod("p", *apps))

    assert len(set(places(outcome(container("a", wants("1g.5gb", 28))).containers))) == 28
    assert outcome(container(gpu=2)).status == "placed"
    too_much = container("a", wants("4g.20gb", 8)), container("b", wants("3g.20gb", 9))
    assert outcome(*too_much).reason == "no_arrangement"
    assert outcome(container("a", wants("1g.5gb+me", 9))).reason == "no_arrangement"


def test_an_init_container_shares_a_later_place_or_has_one_beside_it():
    def outcome(first, later):
        made = pod("p", container("app", wants(later)), init=[container("init", wants(first))])
        return plan_one(make_ledger(node("n", a100())), made)

    assert positions(outcome("7g.40gb", "7g.40gb")) == ["7g.40gb@0-7"] * 2
    assert positions(outcome("4g.20gb", "3g.20gb")) == ["4g.20gb@0-3", "3g.20gb@4-7"]
    assert outcome("7g.40gb", "1g.5gb").reason == "no_arrangement"


def test_a_waiting_pod_starts_when_its_slices_are_free_also_under_a_new_leader():
    story = Story(node("n", a100()))
    story.create(mig_pod("a", "1g.5gb"), mig_pod("b", "2g.10gb"))
    story.new_leader()
    assert story.create(mig_pod("all", "7g.40gb")) == story.end("a") == []
    assert story.end("b") == ["all"]


def test_preemption_evicts_only_the_pods_on_the_slices_and_keeps_these_for_the_preemptor():
    story = Story(node("n", a100()))
    story.create(*(mig_pod(f"p{n}", "1g.5gb") for n in range(7)))
    on_the_right = {f"p{n}" for n in range(7) if held(story, f"p{n}")[0].start >= 4}
    story.create(mig_pod("urgent", "3g.20gb", priority=9))
    assert set(story.evicted) == on_the_right
    first, *rest = story.evicted
    assert story.end(first) == story.create(mig_pod("late", "1g.5gb")) == []
    assert story.end(*rest) == ["urgent"]


@pytest.mark.parametrize("seed", range(3))
def test_the_victims_are_the_best_that_would_do(seed):
    rng, preempted = random.Random(seed), 0
    story = Story(node("a", a100("GPU-a")), node("b", a100("GPU-b")))
    for round_ in range(12):
        for n in range(10):
            profile = rng.choice(["1g.5gb", "1g.5gb", "1g.10gb", "2g.10gb", "3g.20gb"])
            name, never = f"t{round_}-{n}", {"preemptionPolicy": "Never"}
            if not story.create(mig_pod(name, profile, priority=rng.randint(0, 2), spec=never)):
                story.end(name)
        urgent = mig_pod("urgent", rng.choice(list(A100)), priority=rng.randint(2, 3))
        expected = None if fits_without(story, urgent, []) else best_cost(story, urgent, 9)
        story.evicted = []
        story.create(urgent), story.wait(1)
        assert (cost(story, story.evicted) if story.evicted else None) == expected
        if story.evicted:
            preempted += 1
            assert story.end(*story.evicted) == ["urgent"]
        story.end("urgent")
    assert preempted >= 3


def test_a_gang_gets_places_for_all_of_its_members_or_none():
    story = Story(node("n", a100()))
    story.create(mig_pod("first", "1g.5gb"))
    assert story.create(*(member(f"m{n}", 2, resources=wants("3g.20gb")) for n in range(2))) == []
    assert sorted(story.end("first")) == ["m0", "m1"]
    assert_legal(held(story, "m0") + held(story, "m1"))


def test_a_quota_counts_the_instance_and_not_the_places_that_it_closes():
    ledger = make_ledger(node("n", a100()))
    set_quota(ledger, quota(mib=10000))
    found = plan(ledger, *(pod(f"p{n}", mib=1000, annotations=MIG_MODE) for n in range(3)))
    assert statuses(found) == ["placed", "placed", "refused"]
    assert found[2].reason == "quota_exceeded"


def test_a_pod_keeps_its_instance_when_the_card_is_no_longer_on_demand():
    story = Story(node("n", a100()))
    story.create(mig_pod("old", "1g.5gb"))
    inventory = story.ledger.nodes["n"].inventory
    instance = MigInstance("MIG-1", "1g.5gb", 13, 0, 4864)
    fixed = replace(inventory.gpus[0], mig=(instance,), devices=mig_devices(instance, 1))
    inventory = replace(inventory, gpus=(fixed,))
    story.ledger.set_inventory(inventory)
    story.ledger.set_health(all_healthy(inventory))
    assert story.create(mig_pod("new", "1g.5gb")) == []
    assert story.end("old") == ["new"]


def test_a_pod_moves_to_the_same_place_on_a_swapped_card():
    story = Story(node("n", a100("GPU-old")))
    story.create(mig_pod("p", "2g.10gb"))
    (swapped,) = inventories(node("n", a100("GPU-new")))
    story.ledger.set_inventory(swapped)
    story.change("p")
    assert list(story.ledger.bookings["p"].uses) == ["GPU-new::2g.10gb@4-5"]


def test_pods_for_other_cards_never_look_at_the_lanes_of_places():
    ledger = make_ledger(node("mig", a100(None, count=8)), node("plain", card(count=2)))
    index = ledger.card_index
    prices = {ledger.nodes["plain"].cards[0].kind: Price(1, 0, False)}
    assert len(index.lanes) == 200
    assert len(index.cards_for(prices, Preferences(), -1)) == 2


def test_metrics_add_up_one_layout_and_not_all_places():
    ledger = make_ledger(node("n", a100()))
    plan(ledger, mig_pod("p", "3g.20gb"))
    families = LedgerMetrics(ledger, list, lambda: True).collect()
    mib = {one.name: one.value / 2**20 for family in families for one in family.samples}
    assert mib["gpubus_card_memory_bytes"] == 2 * mib["gpubus_card_booked_memory_bytes"] == 39936
