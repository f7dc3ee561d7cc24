"""How many tokens the agent advertises, and which, without a node."""

import pytest

from gpubus.cards import read_cards
from gpubus.pods.assignment import read_assignment
from gpubus.protocol.inventory import Inventory
from gpubus_node_agent.delivery.device_plugin.tokens import RecentCounts, advertised, token_counts
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry
from tests.delivery.pods import container, gpu, init, share
from tests.delivery.test_guard import NAMES, bound, card

CARDS = read_cards(Inventory(node="n", gpus=(card("A"), card("B"))))
OLD_SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 100}


def tenant(limits, *devices, inits=()):
    given = {name: [share(one, 100) for one in devices] for name in ("app", *inits)}
    pod = bound("p", container("app", limits), inits=[init(n, limits) for n in inits], **given)
    return pod, read_assignment(pod).containers


@pytest.mark.parametrize(
    ("tenants", "out", "cards", "shares"),
    [
        ([], "", 2, 6),
        ([], "A", 1, 3),
        ([], "AB", 0, 0),
        ([tenant(gpu(), "A::0")], "A", 2, 3),
        ([tenant(gpu(), "A::0")], "B", 1, 3),
        ([tenant(gpu(), "A::0", inits=["warm"])], "", 2, 6),
        ([tenant(gpu(), "gone::0")], "", 3, 6),
        ([tenant(gpu(1, 100), f"A::{n}") for n in range(2)], "A", 2, 5),
        ([tenant(OLD_SHARE, f"A::{n}") for n in range(3)], "", 5, 6),
    ],
)
def test_counts(tenants, out, cards, shares):
    assert token_counts(CARDS, set(out), tenants, NAMES) == {NAMES.gpu: cards, NAMES.share: shares}


def test_only_free_tokens_are_withdrawn():
    held = frozenset({"token-1", "token-17"})
    in_use = [Entry(pod_uid="p", container="c", resource="r", tokens=held, nonce="n", env={})]
    assert advertised({"r": 1}, in_use, {}) == {"r": held}
    assert advertised({"r": 4}, in_use, {}) == {"r": held | {"token-0", "token-2"}}
    assert advertised({"r": 3}, in_use, {"r": held | {"token-9"}}) == {"r": held | {"token-9"}}


def test_a_count_rises_at_once_and_falls_late():
    recent = RecentCounts(3)
    assert recent.update({"a": 2, "b": 1}, 0) == {"a": 2, "b": 1}
    assert recent.update({"a": 4}, 10) == {"a": 4, "b": 1}
    assert recent.update({"a": 1}, 12) == {"a": 4, "b": 1}
    assert recent.update({"a": 1}, 13) == {"a": 4, "b": 0}
    assert recent.update({"a": 1}, 15) == {"a": 1, "b": 0}
    assert recent.settled
