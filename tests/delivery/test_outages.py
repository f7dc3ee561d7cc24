"""Containers that restart while health or the bus is away."""

from tests.delivery.pods import gpu, share, simple
from tests.rig import wait_until


def test_without_the_bus_only_the_card_with_a_grave_xid_is_withheld(site):
    site.add_cards("GPU-a", "GPU-b")
    site.start(allocator=False)
    on_a, on_b = (
        site.create_assigned(simple(f"on-{n}", gpu(1, 100)), app=[share(f"GPU-{n}::0", 100)])
        for n in "ab"
    )
    site.seen(on_a)
    site.seen(on_b)
    site.await_state("GPU-a", "healthy")

    site.nats.kill()
    site.machine.raise_xid("GPU-b", 13)  # an application's own fault
    site.machine.raise_xid("GPU-a", 48)
    wait_until(lambda: "GPU-a" not in site.spec())
    site.agent.kill()
    site.agent.start()
    site.await_serving()
    site.node.kill_container(on_a, "app")

    assert site.crash(on_b).devices == ["GPU-b::0"]
    site.await_event(on_a, "GPU-a is waiting for health to judge Xid 48")
    assert set(site.runs(on_a)) == {0}

    site.nats.start()
    site.await_state("GPU-a", "unhealthy")
    site.gpubus.run("clear", "--node", site.node.name, "--gpu", "GPU-a")
    wait_until(lambda: "GPU-a" in site.spec())
    site.nudge(on_a)
    assert site.seen(on_a, run=1).devices == ["GPU-a::0"]
