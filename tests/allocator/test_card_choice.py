"""Which of several cards that would do is chosen: links, degradation and the driver's reserve."""

import pytest
from msgspec.structs import replace

from gpubus_cli.commands.plan import all_healthy
from tests.allocator.builders import card, gpus, make_ledger, node, plan, plan_one, pod, statuses


def linked(*uuids):
    return [card(uuid, nvlink="x") for uuid in uuids]


def test_a_single_card_leaves_a_linked_pair_whole():
    ledger = make_ledger(node("n", *linked("a", "b"), card("c"), card("d")))
    single, pair = plan(ledger, pod("single", gpu=1), pod("pair", gpu=2))
    assert (gpus(single), gpus(pair)) == (["c"], ["a", "b"])


def test_a_pair_that_is_broken_already_is_used_up_first():
    cards = [card(uuid, nvlink=link) for uuid, link in zip("abcd", "xyxy", strict=True)]
    results = plan(
        make_ledger(node("n", *cards)), pod("p", gpu=1), pod("q", gpu=1), pod("r", gpu=2)
    )
    assert list(map(gpus, results)) == [["a"], ["c"], ["b", "d"]]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("cards", "chosen"), [(1, "plain"), (2, "bridged")])
def test_links_count_in_the_choice_of_node(order, cards, chosen):
    nodes = [node("plain", card(count=2)), node("bridged", *linked("a", "b"))][::order]
    assert plan_one(make_ledger(*nodes), pod("p", gpu=cards)).node == chosen


def test_a_degraded_card_is_used_last():
    ledger = make_ledger(node("m", card("slow"), card("a")), node("n", card("b")))
    health = all_healthy(ledger.nodes["m"].inventory)
    groups = [replace(g, reason="degraded") if g.gpu == "slow" else g for g in health.groups]
    ledger.set_health(replace(health, groups=tuple(groups)))
    results = plan(ledger, *(pod(name, gpu=1) for name in "pqr"))
    assert list(map(gpus, results)) == [["a"], ["b"], ["slow"]]


def with_reserve():
    ledger = make_ledger(node("n", card(memory=24000)))
    inventory = ledger.nodes["n"].inventory
    ledger.set_inventory(replace(inventory, gpus=(replace(inventory.gpus[0], reserved_mib=500),)))
    return ledger


def test_shares_together_get_the_card_less_the_drivers_reserve():
    results = plan(with_reserve(), pod("a", mib=12000), pod("b", mib=12000), pod("c", mib=11500))
    assert statuses(results) == ["placed", "pending", "placed"]
    halves = plan(with_reserve(), pod("a", percent=50), pod("b", percent=50))
    assert [one.containers["app"][0].memory_mib for one in halves] == [11750, 11750]


@pytest.mark.parametrize(("asked", "given"), [({"gpu": 1}, 24000), ({"mib": 23800}, 23800)])
def test_a_request_that_only_the_whole_card_can_meet_gets_it(asked, given):
    first, second = plan(with_reserve(), pod("a", **asked), pod("b", mib=1))
    assert (first.containers["app"][0].memory_mib, second.reason) == (given, "cards_in_use")
    assert plan_one(with_reserve(), pod("p", mib=24001)).status == "pending"
