"""What the allocator tells the command line, the dashboard and Prometheus."""

import pytest

from gpubus.base.quantities import MIB
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.allocator import BookedCardsQuery, QuotaQuery, WaitingQuery
from gpubus_allocator.ledger.entries import make_booking
from gpubus_allocator.metrics import LedgerMetrics
from gpubus_allocator.queries import pages
from gpubus_cli.output.allocator_state import NodeBookings
from gpubus_cli.output.card_status import node_status
from tests.allocator.builders import NAMES, card, make_ledger, node, pod, quota, set_quota, typed
from tests.allocator.story import Story, mig_card, ranked


def serve_elsewhere(ledger, name, gpu, device):
    given = {"app": (AssignedDevice(gpu=gpu, device=device, memory_mib=0, cores=0),)}
    ledger.book(name, make_booking(typed(pod(name, gpu=1)), "n", given, NAMES))


def test_cards_that_another_plugin_gave_out_count_as_booked():
    ledger = make_ledger(node("n", card("GPU-a"), card("GPU-b"), mig_card("GPU-m", 40, 20)))
    serve_elsewhere(ledger, "whole", "GPU-a", "GPU-a")
    serve_elsewhere(ledger, "first-replica", "GPU-b", "GPU-b::0")
    serve_elsewhere(ledger, "second-replica", "GPU-b", "GPU-b::1")
    serve_elsewhere(ledger, "before-the-split", "GPU-m", "GPU-m")
    samples = [
        s for one in LedgerMetrics(ledger, list, lambda: True).collect() for s in one.samples
    ]

    def values(name):
        return {s.labels["uuid"]: s.value for s in samples if s.name == f"gpubus_card_{name}"}

    assert values("memory_bytes") == {
        "GPU-a": 24000 * MIB,
        "GPU-b": 24000 * MIB,
        "GPU-m": 60000 * MIB,
    }
    assert values("booked_memory_bytes") == values("memory_bytes")
    assert values("booked_cores_percent") == values("cores_percent")
    booked = pages.booked_cards_page(ledger, BookedCardsQuery()).nodes["n"]
    assert [one.memory_mib for one in booked] == [24000, 12000, 12000, 40000, 20000]


@pytest.mark.parametrize("rows", [1, 2, 3, 100])
def test_pages_hold_everything_once(monkeypatch, rows):
    monkeypatch.setattr(pages, "_ROWS_PER_PAGE", rows)
    story = Story(node("a", card(model="T4"), count=3), node("b", card(), count=3))
    on_l4 = {"nvidia.com/use-gputype": "L4"}
    story.create(*(pod(f"p{n}", gpu=1, annotations=on_l4) for n in range(9)))
    ledger = story.scheduler.ledger
    for namespace in "xyz":
        set_quota(ledger, quota(mib=1, cores=1, namespace=namespace))

    found = [pages.booked_cards_page(ledger, BookedCardsQuery())]
    while found[-1].more:
        found.append(pages.booked_cards_page(ledger, BookedCardsQuery(after=found[-1].last)))
    assert [name for page in found for name in page.nodes] == ["b-0", "b-1", "b-2"]

    found = [pages.waiting_page(story.scheduler, WaitingQuery())]
    while found[-1].last is not None:
        found.append(pages.waiting_page(story.scheduler, WaitingQuery(after=found[-1].last)))
    assert [one.name for page in found for one in page.pods] == [f"p{n}" for n in range(3, 9)]
    assert found[0].total == 6 and max(len(page.pods) for page in found) <= rows

    found = [pages.quota_page(ledger, QuotaQuery())]
    while found[-1].more:
        found.append(pages.quota_page(ledger, QuotaQuery(after=found[-1].lines[-1].namespace)))
    assert "".join(line.namespace for page in found for line in page.lines) == "xxyyzz"


def test_room_that_is_reserved_is_not_free():
    story = Story(node("n", card("GPU-a"), card("GPU-b")))
    story.create(ranked("low", 0, gpu=1))
    story.create(ranked("high", 100, gpu=2))
    ledger = story.scheduler.ledger
    page = pages.booked_cards_page(ledger, BookedCardsQuery())
    state, bookings = ledger.nodes["n"], NodeBookings(page.nodes["n"], page.reserved["n"])
    cards = node_status(state.inventory, state.health, bookings).cards
    assert sorted(len(one.bookings) for one in cards) == [0, 1]
    assert [(one.free_mib, one.is_free) for one in cards] == [(0, False)] * 2
    (waiting,) = pages.waiting_page(story.scheduler, WaitingQuery()).pods
    assert (waiting.name, waiting.priority, waiting.nominated_node) == ("high", 100, "n")
