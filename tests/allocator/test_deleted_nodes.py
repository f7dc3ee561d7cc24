"""A scale-down, and `gpubus forget`, with the three services on a real API server and bus."""

from tests.allocator.builders import card, node
from tests.rig import wait_until


def test_a_node_that_is_deleted_or_forgotten_leaves_at_once_and_its_fault_stays(site):
    def shown():
        return {one["gpu"]: one["state"] for one in site.gpubus.json("status")["devices"]}

    site.start(node("a", card("GPU-a")), node("b", card("GPU-b")), node("c", card("GPU-c")))
    site.inject("a", "GPU-a", 48)
    refused = site.gpubus.run("forget", "--node", "b", check=False)
    assert "the agent of b may be running" in refused.stderr
    site.agent.stop()

    site.cluster.delete("Node", "a")
    wait_until(lambda: shown().keys() == {"GPU-b", "GPU-c"})
    wait_until(
        lambda: site.gpubus.run("forget", "--node", "b", check=False).stdout == "Forgot b.\n"
    )
    assert shown().keys() == {"GPU-c"}

    (site.folder / "agent").rename(site.folder / "old-agent")
    site.start_agent(node("new", card("GPU-a"), card("GPU-b")))
    wait_until(lambda: shown().items() >= {("GPU-a", "unhealthy"), ("GPU-b", "healthy")})
