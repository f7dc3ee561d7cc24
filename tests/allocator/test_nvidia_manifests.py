"""Manifests as they are written for NVIDIA's plugin, and their usual slips."""

import pytest

from tests.allocator.builders import card, container, make_ledger, node, plan_one, pod

PRIVILEGED = {"securityContext": {"privileged": True}}


def outcome(manifest):
    return plan_one(make_ledger(node("n", card())), manifest)


def test_a_privileged_container_is_refused_only_if_it_asks_for_a_device():
    helper = container("firewall") | PRIVILEGED
    assert outcome(pod("p", container(gpu=1), init=[helper])).status == "placed"
    assert outcome(pod("p", container(mib=100), helper)).status == "placed"
    assert outcome(pod("p", container(gpu=1) | PRIVILEGED)).reason == "privileged"


@pytest.mark.parametrize("asked", [{"gpu": 1}, {}])
@pytest.mark.parametrize(
    "key",
    [
        *("nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"),
        "huawei.com/Ascend910B3-memory",
    ],
)
def test_a_size_written_as_an_annotation_is_refused_with_its_place(key, asked):
    refused = outcome(pod("p", annotations={key: "30"}, **asked))
    assert refused.status == "refused"
    assert refused.message.endswith(f"put `{key}: 30` in the container's resources.limits")


@pytest.mark.parametrize(
    "resource", ["nvidia.com/A100", "nvidia.com/pgpu", "huawei.com/Ascend910", "amd.com/gpu"]
)
@pytest.mark.parametrize("spec", [{}, {"nodeName": "n"}])
def test_a_device_that_no_node_serves_is_named(resource, spec):
    waiting = outcome(pod("p", container(resources={resource: 1}), spec=spec))
    assert (waiting.status, waiting.reason) == ("pending", "no_such_device")
    assert waiting.message == f"asks for {resource}, which no node serves"
    assert outcome(pod("p", container(resources={resource: 0}))).message.endswith("no device")
