"""No pod is placed by a verdict that may be out of date."""

import asyncio
from urllib.parse import urlsplit

from tests.allocator.builders import card, node, pod
from tests.rig import free_port, wait_until
from tests.rig.link import Link


def test_with_health_dead_no_pod_goes_to_any_card(site):
    site.start(node("n", card("GPU-a")), health_flags=("--silence-seconds", 3))
    site.health.kill()
    site.gpubus.start("inject", "--node", "n", "--gpu", "GPU-a", "--xid", 79)
    site.await_states(lambda states: set(states.values()) == {"unknown"})
    site.create(pod("p", gpu=1))
    site.waits("p", "no card is given out for now")
    site.health.start()
    site.waits("p", "1 card is unhealthy (Xid 79)")


async def test_a_leader_that_is_cut_off_says_why_and_gives_way_to_a_standby(site, nats):
    def blocking(action, *arguments):
        return asyncio.to_thread(action, *arguments)

    site.start(node("n", card("GPU-a"), card("GPU-b")), allocator=False)
    async with Link(urlsplit(nats.url).port) as link:
        leader = site.start_allocator("--nats-url", f"nats://{link.address}")
        await blocking(leader.wait_for_output, '"deciding"')
        link.cut()
        await blocking(site.inject, "n", "GPU-a", 79)
        await blocking(leader.wait_for_output, "offering the lead")
        await blocking(site.create, pod("p", gpu=1))
        await blocking(site.waits, "p", "The allocator cannot reach NATS")

        site.webhook_port, site.extender_port = free_port(), free_port()
        site.start_allocator()
        assert await blocking(site.card_of, "p") == "GPU-b"


def test_a_throttled_binding_is_decided_afresh(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")))
    verdict, asked = [429], []
    with site.binding_gate(lambda name: asked.append(name) or verdict[0]):
        site.create(pod("p", gpu=1))
        wait_until(lambda: asked)
        site.inject("n", "GPU-a", 79)
        tries = len(asked)
        wait_until(lambda: len(asked) > tries + 1)
        verdict[0] = True
        assert site.card_of("p") == "GPU-b"
