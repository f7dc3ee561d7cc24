"""`plan` applies the rules of the live allocator, with the objects that its files describe."""

import json

from tests.allocator.builders import card, node, pod, write_fleet
from tests.allocator.story import affinity


def test_priorities_volumes_and_anti_affinity(gpubus, tmp_path):
    nodes = (node(zone, card(), labels={"zone": zone}) for zone in "ab")
    in_b = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]}
    bound = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    claimed = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}
    web = pod("web", mib=100, labels={"app": "web"}, spec=affinity("podAntiAffinity", app="web"))
    objects = [
        {"kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9},
        {"kind": "PersistentVolumeClaim", "metadata": bound, "spec": {"volumeName": "disk"}},
        {
            "kind": "PersistentVolume",
            "metadata": {"name": "disk"},
            "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [in_b]}}},
        },
        {
            "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": {"replicas": 3, "template": web},
        },
        pod("database", gpu=1, spec=claimed | {"priorityClassName": "high"}),
    ]
    (tmp_path / "pods.json").write_text(json.dumps(objects))
    fleet = write_fleet(tmp_path / "fleet.json", nodes)
    results = gpubus.json("plan", "--fleet", fleet, tmp_path / "pods.json")["pods"]
    assert [one["node"] or one["reason"] for one in results] == [
        *("a", "preempted", "anti_affinity", "b"),
    ]
