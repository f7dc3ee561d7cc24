"""The agent as the last guard. No allocator runs, so annotations stay as the tests write them."""

import pytest

from tests.delivery.pods import ANNOTATION, container, gpu, init, pod, share, simple
from tests.delivery.site import CARD_MIB
from tests.rig import wait_until


def test_a_wrong_annotation_gets_nothing_and_the_event_says_why(site):
    site.add_cards("GPU-a", "GPU-b")
    site.start(allocator=False)
    here = {"nodeName": site.node.name}
    first = site.create_assigned(simple("first", gpu(1, 60000)), app=[share("GPU-a::0", 60000)])
    assert site.seen(first).devices == ["GPU-a::0"]

    copied = {ANNOTATION: first["metadata"]["annotations"][ANNOTATION]}
    elsewhere = site.create(simple("elsewhere", gpu(1, 100), **here))
    refused = {
        "has not assigned it devices": site.create(simple("bare", gpu(), **here)),
        "written for another pod": site.create(
            simple("copy", gpu(1, 60000), annotations=copied, **here)
        ),
        "another pod or node": site.annotate(
            elsewhere, {"app": [share("GPU-b::0", 100)]}, node="x"
        ),
        "cannot be read": site.create(simple("junk", gpu(), annotations={ANNOTATION: "{"}, **here)),
        "does not match app's limits": site.create_assigned(
            simple("greedy", gpu(1, 100)), app=[share("GPU-b::1", CARD_MIB)]
        ),
        "90000 of its 81559 MiB": site.create_assigned(
            simple("late", gpu(1, 30000)), app=[share("GPU-a::1", 30000)]
        ),
    }
    no_request = site.create_assigned(simple("no-request"), app=[share("GPU-b::2", 100)])

    for reason, waiting in refused.items():
        site.assert_waits(waiting, reason)
    assert (site.seen(no_request).devices, site.seen(no_request).nodes) == ([], set())

    site.cluster.delete("Pod", "first", grace_s=1)
    late = refused["90000 of its 81559 MiB"]
    wait_until(lambda: not site.current(first))
    site.nudge(late)
    assert site.seen(late).devices == ["GPU-a::1"]


def test_the_pod_that_came_first_wins_also_after_a_restart_of_the_agent(site):
    site.add_cards("GPU-a", "GPU-b")
    site.start(allocator=False)
    older = site.create_assigned(simple("older", gpu()), app=[share("GPU-a::0", CARD_MIB, 100)])
    site.seen(older)
    victim = site.create_assigned(simple("victim", gpu()), app=[share("GPU-b::0", CARD_MIB, 100)])
    site.seen(victim)

    site.agent.kill()
    site.annotate(older, {"app": [share("GPU-b::1", CARD_MIB, 100)]})
    site.agent.start()
    site.await_serving()
    site.node.kill_container(older, "app")

    assert site.crash(victim).devices == ["GPU-b::0"]
    site.await_event(older, "was changed after app had been given GPU-a::0")
    assert set(site.runs(older)) == {0}


def test_an_unhealthy_card_is_withheld_only_from_containers_that_need_it(site):
    site.add_cards("GPU-a", "GPU-b")
    site.start(allocator=False)
    on_a = site.create_assigned(simple("on-a", gpu(1, 100)), app=[share("GPU-a::0", 100)])
    moved_on = site.create_assigned(
        pod("moved-on", container("app", gpu(1, 100)), inits=[init("warm", gpu(1, 100))]),
        warm=[share("GPU-a::1", 100)],
        app=[share("GPU-b::0", 100)],
    )
    site.seen(on_a)
    site.assert_own_devices(moved_on)
    site.await_state("GPU-a", "healthy")

    site.machine.raise_xid("GPU-a", 79)
    wait_until(lambda: "GPU-a" not in site.spec())
    site.node.kill_container(on_a, "app")
    new = site.create_assigned(simple("new", gpu(1, 100)), app=[share("GPU-a::2", 100)])

    assert site.crash(moved_on).devices == ["GPU-b::0"]
    site.assert_waits(new, "GPU-a is unhealthy")
    site.await_event(on_a, "GPU-a is unhealthy")
    assert set(site.runs(on_a)) == {0}


def test_a_container_waits_while_the_runtime_has_cdi_off(site):
    site.add_cards("GPU-a")
    site.start(allocator=False)
    if not site.node.has_cdi_switch():
        pytest.skip("from containerd 2.4, CDI is always on")
    site.node.switch_cdi(False)
    try:
        waiting = site.create_assigned(simple("p", gpu(1, 100)), app=[share("GPU-a::0", 100)])
        site.assert_waits(waiting, "CDI is switched off in containerd")
        wait_until(lambda: "CDI is switched off" in site.inventory().delivery.problem)
    finally:
        site.node.switch_cdi(True)
    site.nudge(waiting)
    site.assert_own_devices(waiting)


def test_a_container_waits_while_the_checkpoint_is_unreadable(site):
    site.add_cards("GPU-a")
    site.start(allocator=False)
    crashing = site.create_assigned(simple("p", gpu(1, 100)), app=[share("GPU-a::0", 100)])
    site.seen(crashing)
    checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    (site.folder / "damaged").write_text('{"Data":{"PodDeviceEntries":[{"PodUID"')

    site.node.namespaces.run("mount", "--bind", site.folder / "damaged", checkpoint)
    try:
        site.node.kill_container(crashing, "app")
        site.await_event(crashing, "kubelet_internal_checkpoint cannot be read")
        assert set(site.runs(crashing)) == {0}
        assert not site.inventory().delivery.serving
    finally:
        site.node.namespaces.run("umount", checkpoint)

    # Plain damage mends itself: the agent has kubelet write the file again.
    site.node.path(checkpoint).write_text("{")
    site.nudge(crashing)
    assert site.seen(crashing, run=1).devices == ["GPU-a::0"]
