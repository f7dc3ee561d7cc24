"""Tokens, replicas and MIG's single strategy, as the core sees them."""

import pytest
from msgspec.structs import replace

from gpubus_allocator.ledger.tokens import stand_ins_wanted
from tests.allocator.builders import NAMES, card, container, make_ledger, node, plan, pod, statuses
from tests.allocator.site import tokens
from tests.allocator.story import Story, ranked

SINGLE = {"nvidia.com/mig.strategy": "single"}
SPLIT = card(mig=[{"profile": "1g.5gb", "gi": gi, "memory": 4864} for gi in (1, 2, 3)])


def sharing(strategy="timeSlicing", name="nvidia.com/gpu", replicas=4, **fields):
    return {"sharing": {strategy: {"resources": [{"name": name, "replicas": replicas}]} | fields}}


def asking(resource, count):
    return [pod(f"p{n}", container("app", {resource: 1})) for n in range(count)]


def show_tokens(story, reported=None):
    """Makes node n list its tokens, as kubelet would. Its agent may report fewer."""
    state = story.ledger.nodes["n"]
    delivery = replace(state.inventory.delivery, tokens=reported or {})
    story.ledger.set_inventory(replace(state.inventory, delivery=delivery))
    story.ledger.set_facts("n", replace(state.facts, allocatable=tokens(state.inventory)))
    return story.run()


@pytest.mark.parametrize(
    ("fields", "device", "resource", "fitting"),
    [
        ({}, card(count=2), "nvidia.com/gpu", 2),
        ({}, card(), "nvidia.com/gpu.shared", 0),
        ({"nvidia_plugin": sharing()}, card(count=2), "nvidia.com/gpu", 8),
        ({"nvidia_plugin": sharing(replicas=150)}, card(), "nvidia.com/gpu", 150),
        ({"nvidia_plugin": sharing("mps", replicas=3)}, card(), "nvidia.com/gpu", 3),
        ({"nvidia_plugin": sharing(renameByDefault=True)}, card(), "nvidia.com/gpu.shared", 4),
        ({"nvidia_plugin": sharing(renameByDefault=True)}, card(), "nvidia.com/gpu", 0),
        ({}, SPLIT, "nvidia.com/gpu", 0),
        ({"labels": SINGLE}, SPLIT, "nvidia.com/gpu", 3),
        ({"labels": SINGLE}, SPLIT, "nvidia.com/mig-1g.5gb", 3),
        ({"labels": SINGLE}, card(), "nvidia.com/gpu", 1),
        ({"nvidia_plugin": {"flags": {"migStrategy": "single"}}}, SPLIT, "nvidia.com/gpu", 3),
        ({"labels": SINGLE, "nvidia_plugin": sharing()}, SPLIT, "nvidia.com/gpu", 12),
        ({"nvidia_plugin": sharing()}, SPLIT, "nvidia.com/mig-1g.5gb", 3),
        (
            {"nvidia_plugin": sharing(name="mig-1g.5gb", renameByDefault=True)},
            SPLIT,
            "nvidia.com/mig-1g.5gb.shared",
            12,
        ),
    ],
)
def test_a_node_takes_as_many_pods_as_it_has_tokens(fields, device, resource, fitting):
    ledger = make_ledger(node("n", device, **fields))
    assert tokens(ledger.nodes["n"].inventory).get(resource, 0) == fitting
    allocations = plan(ledger, *asking(resource, fitting + 1))
    assert statuses(allocations) == ["placed"] * fitting + ["pending"]
    assert len({one.containers["app"][0].device for one in allocations[:-1]}) == fitting


def test_a_replica_under_mps_is_an_equal_part_and_comes_singly():
    ledger = make_ledger(node("n", card(count=2), nvidia_plugin=sharing("mps")))
    one, two = plan(ledger, pod("one", gpu=1), pod("two", gpu=2))
    assert [(d.memory_mib, d.cores) for d in one.containers["app"]] == [(6000, 25)]
    assert two.reason == "one_replica_each"


@pytest.mark.parametrize("size", [{"mib": 100}, {"cores": 100}])
def test_a_pod_with_a_size_keeps_off_replicated_cards(size):
    ledger = make_ledger(node("n", card(), nvidia_plugin=sharing()))
    assert plan(ledger, pod("p", gpu=1, **size))[0].reason == "card_is_replicated"


def test_a_pod_that_accepts_an_instance_for_a_card_needs_no_cards_token():
    story = Story(node("n", SPLIT))
    show_tokens(story)
    assert story.create(pod("p", gpu=1, annotations={"nvidia.com/vgpu-mode": "mig"})) == ["p"]
    assert story.ledger.nodes["n"].free(NAMES.gpu) == 0


def test_each_card_with_shares_needs_one_stand_in_also_once_it_has_failed():
    story = Story(node("n", card("GPU-a"), card("GPU-b"), card("GPU-c")))
    state = story.ledger.nodes["n"]
    story.create(pod("whole", gpu=1), pod("a", mib=15000), pod("b", mib=5000))
    assert stand_ins_wanted(state, NAMES) == 1
    story.create(pod("c", mib=15000))
    story.fail("n", *story.gpus_of("c"))
    assert stand_ins_wanted(state, NAMES) == 2
    story.end("c")
    assert stand_ins_wanted(state, NAMES) == 1


def test_under_the_single_strategy_each_instance_with_a_share_needs_one():
    story = Story(node("n", SPLIT, labels=SINGLE))
    assert len(story.create(pod("plain", gpu=1), pod("a", mib=1000), pod("b", mib=1000))) == 3
    assert stand_ins_wanted(story.ledger.nodes["n"], NAMES) == 2


def test_a_token_that_the_agent_has_withdrawn_is_not_used_while_the_node_still_lists_it():
    story = Story(node("n", card(count=2)))
    show_tokens(story, {NAMES.gpu: 1})
    assert story.create(pod("first", gpu=1), pod("second", gpu=1)) == ["first"]
    assert "too little nvidia.com/gpu free" in story.why("second").message
    assert show_tokens(story, {NAMES.gpu: 2}) == ["second"]


def test_a_full_node_is_explained_by_its_cards_and_shares_make_way_for_a_whole_card():
    story = Story(node("n", card(count=2)))
    show_tokens(story)
    story.create(ranked("whole", 5, gpu=1), ranked("share", 0, mib=1000), pod("pair", gpu=3))
    assert story.why("pair").reason == "cards_in_use"
    story.create(ranked("urgent", 5, gpu=1))
    assert story.evicted == ["share"]
    assert story.end("share") == ["urgent"]
