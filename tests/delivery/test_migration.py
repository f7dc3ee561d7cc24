"""Taking over a node on which another device plugin has served pods."""

import json
import sys

from tests.delivery import other_plugin
from tests.delivery.pods import ANNOTATION, gpu, simple
from tests.rig import wait_until


def served_by_other_plugin(site, pod, ids, hami_answer=None):
    command = [sys.executable, "-P", other_plugin.__file__, *ids]
    env = {"HAMI_ANSWER": json.dumps(hami_answer or {})}
    with site.node.namespaces.process("other-plugin", command, env=env) as plugin:
        plugin.wait_for_output("listed")
        wait_until(lambda: site.node.allocatable("nvidia.com/gpu") == len(ids))
        pod["spec"] |= {"nodeName": site.node.name, "schedulerName": "default-scheduler"}
        created = site.create(pod)
        site.seen(created)
    return created


def test_pods_of_other_plugins_keep_their_cards_and_can_restart(site):
    site.add_cards("GPU-a", "GPU-b", "GPU-c")
    by_nvidia = served_by_other_plugin(site, simple("by-nvidia", gpu()), ["GPU-a"])
    hami_annotations = {
        "hami.io/vgpu-node": site.node.name,
        "hami.io/vgpu-devices-allocated": "GPU-b,NVIDIA,60000,0:;",
    }
    answer = {
        "NVIDIA_VISIBLE_DEVICES": "GPU-b",
        "CUDA_DEVICE_MEMORY_LIMIT_0": "60000m",
        "CUDA_DEVICE_SM_LIMIT": "0",
    }
    hami_pod = simple(
        "by-hami", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 60000}, annotations=hami_annotations
    )
    by_hami = served_by_other_plugin(site, hami_pod, ["GPU-c-0", "GPU-c-1"], answer)

    site.start()
    whole = site.create(simple("whole", gpu()))
    assert site.seen(whole).nodes == site.nodes_of("GPU-c")
    too_large = site.create(simple("too-large", gpu(1, 30000)))
    beside = site.create(simple("beside", gpu(1, 20000)))

    assert site.seen(beside).nodes == site.nodes_of("GPU-b")
    assert "nodeName" not in site.current(too_large)["spec"]
    site.node.kubelet.restart()
    for old, card in ((by_nvidia, "GPU-a"), (by_hami, "GPU-b")):
        assert site.crash(old).env["NVIDIA_VISIBLE_DEVICES"] == card
        assert ANNOTATION not in site.current(old)["metadata"].get("annotations", {})

    site.cluster.delete("Pod", "by-nvidia", grace_s=1)
    assert site.seen(too_large).nodes == site.nodes_of("GPU-a")
