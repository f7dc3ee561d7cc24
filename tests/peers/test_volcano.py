"""Volcano's scheduler chooses the nodes, and the allocator gives the bound pods their cards."""

import json

from tests.allocator.builders import card, node, pod
from tests.allocator.test_stand_ins import FLAGS, stand_ins
from tests.peers.programs import install_definitions, needs, path
from tests.rig import Process, wait_until

pytestmark = needs("VOLCANO_SCHEDULER", "VOLCANO_CRDS")

PLUGINS = (("priority", "gang"), ("predicates", "proportion", "nodeorder", "binpack"))


def volcano(site):
    tiers = [{"plugins": [{"name": name} for name in tier]} for tier in PLUGINS]
    config = site.folder / "volcano" / "scheduler.json"
    config.parent.mkdir()
    config.write_text(json.dumps({"actions": "enqueue, allocate, backfill", "tiers": tiers}))
    command = [
        *(path("VOLCANO_SCHEDULER"), f"--kubeconfig={site.cluster.kubeconfig}"),
        *(f"--scheduler-conf={config}", "--leader-elect=false", "--cache-dumper=false"),
    ]
    return Process(command, site.folder / "volcano.log", env={"DEBUG_SOCKET_DIR": config.parent})


def test_a_gang_of_whole_card_pods_starts_once_it_has_enough_free_cards(site):
    cluster = site.cluster
    install_definitions(cluster, path("VOLCANO_CRDS"))
    site.start(node("a", card(), card()), node("b", card(), card()), flags=FLAGS)
    site.enable_webhook()
    site.create(pod("share", mib=1000), scheduler=None)
    wait_until(lambda: stand_ins(cluster, "card"))
    names = [f"m{n}" for n in range(4)]
    with volcano(site):
        # Volcano's controllers would open the queue that its scheduler makes.
        wait_until(lambda: cluster.get("Queue", "default"))
        cluster.patch("Queue", "default", {"status": {"state": "Open"}}, subresource="status")
        kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
        spec = {"minMember": 4, "queue": "default"}
        cluster.create(kind | {"metadata": {"name": "job"}, "spec": spec})
        annotations = {"scheduling.k8s.io/group-name": "job"}
        site.create(*(pod(n, gpu=1, annotations=annotations) for n in names), scheduler="volcano")

        # It has found places for three, and none for the fourth.
        wait_until(
            lambda: any(
                "nvidia.com/gpu" in site.condition(name).get("message", "") for name in names
            )
        )
        assert not any(site.get(name)["spec"].get("nodeName") for name in names)
        cluster.delete("Pod", "share")
        assert len({site.card_of(name) for name in names}) == 4
