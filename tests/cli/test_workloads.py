"""`gpubus plan` on the kinds that other controllers turn into pods."""

import json

import pytest

from tests.allocator.builders import card, node, pod, write_fleet
from tests.cli.services import Services

FLEET = (
    node("a", card(count=2), labels={"pool": "train"}),
    node("b", card(count=2), labels={"pool": "train"}),
    node("c", card(), taints=[{"key": "mine", "effect": "NoSchedule"}]),
)


def template(spec=None, labels=None, **asks):
    made = pod("", spec=spec, **asks)
    return {"metadata": {"labels": labels or {}}, "spec": made["spec"]}


def custom(api_group, kind, spec, labels=None):
    metadata = {"name": "w", "labels": labels or {}}
    return {"apiVersion": f"{api_group}/v1", "kind": kind, "metadata": metadata, "spec": spec}


def job(parallelism, **fields):
    return {"spec": {"parallelism": parallelism, "template": template(mib=100, **fields)}}


def leader_worker_set(replicas, size, **spec):
    group = {"size": size, "workerTemplate": template(gpu=1)}
    spec |= {"replicas": replicas, "leaderWorkerTemplate": group}
    return custom("leaderworkerset.x-k8s.io", "LeaderWorkerSet", spec)


def ray_cluster(**workers):
    group = {"groupName": "Small_GPU", "template": template(gpu=1)} | workers
    return {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [group]}


def pytorch_job(workers, **spec):
    roles = {"Master": {"template": template(gpu=1)}}
    roles["Worker"] = {"replicas": workers, "template": template(gpu=1)}
    return custom("kubeflow.org", "PyTorchJob", {"pytorchReplicaSpecs": roles} | spec)


def daemon_set(**spec):
    return custom("apps", "DaemonSet", {"template": template(spec, mib=100)})


def pod_group_and_job_set(members):
    jobs = job(1, labels={"scheduling.x-k8s.io/pod-group": "w"})
    jobs["spec"]["template"]["spec"] = template(gpu=1)["spec"]
    replicated = [{"name": "ranks", "replicas": members, "template": jobs}]
    return [
        custom("jobset.x-k8s.io", "JobSet", {"replicatedJobs": replicated}),
        custom("scheduling.x-k8s.io", "PodGroup", {"minMember": members}),
    ]


@pytest.fixture
def plan(invoke, tmp_path):
    fleet = write_fleet(tmp_path / "fleet.json", FLEET)

    def plan(objects, *flags):
        (tmp_path / "pods.json").write_text(json.dumps(objects))
        return invoke("plan", "--fleet", fleet, tmp_path / "pods.json", "-o", "json", *flags)

    return plan


def pods_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["pods"]


TWO_JOBS = [
    {"name": "driver", "template": job(1)},
    {"name": "x", "replicas": 2, "template": job(2)},
]
KINDS = {
    "CronJob": (custom("batch", "CronJob", {"jobTemplate": job(2)}), "w-0 w-1"),
    "DaemonSet": (daemon_set(), "w-a w-b"),
    "DaemonSet that tolerates": (daemon_set(tolerations=[{"operator": "Exists"}]), "w-a w-b w-c"),
    "DaemonSet that selects": (daemon_set(nodeSelector={"kubernetes.io/hostname": "b"}), "w-b"),
    "JobSet": (
        custom("jobset.x-k8s.io", "JobSet", {"replicatedJobs": TWO_JOBS}),
        "w-driver-0 w-x-0 w-x-1 w-x-2 w-x-3",
    ),
    "LeaderWorkerSet": (leader_worker_set(2, 2), "w-0 w-0-1 w-1 w-1-1"),
    "RayService": (
        custom("ray.io", "RayService", {"rayClusterConfig": ray_cluster(replicas=1, numOfHosts=2)}),
        "w-head-0 w-worker-small-gpu-0 w-worker-small-gpu-1",
    ),
    "Ray, scaled to nothing": (custom("ray.io", "RayCluster", ray_cluster()), "w-head-0"),
    "PyTorchJob": (pytorch_job(2), "w-master-0 w-worker-0 w-worker-1"),
    "a pod's fields among others": (
        custom("example.com", "Model", {"predictor": template(gpu=1)["spec"] | {"minReplicas": 2}}),
        "w-0 w-1",
    ),
    "suspended for Kueue": (
        custom(
            "batch", "Job", job(1)["spec"] | {"suspend": True}, {"kueue.x-k8s.io/queue-name": "q"}
        ),
        "w-0",
    ),
    "two kinds of one name": (
        [
            custom("batch", "Job", job(1)["spec"]),
            custom("batch", "CronJob", {"jobTemplate": job(1)}),
        ],
        "w-0 w-cronjob-0",
    ),
}


@pytest.mark.parametrize(("objects", "names"), KINDS.values(), ids=KINDS)
def test_pod_templates_are_found_and_counted(plan, objects, names):
    pods = pods_of(plan(objects, "--strict"))
    assert {one["name"]: one["status"] for one in pods} == dict.fromkeys(names.split(), "placed")


def test_a_daemon_pod_goes_to_its_own_node(plan):
    assert [one["node"] for one in pods_of(plan(daemon_set()))] == ["a", "b"]
    (nowhere,) = pods_of(plan(daemon_set(nodeSelector={"pool": "none"})))
    assert nowhere["reason"] == "node_selector"


RAY_GANG = {"ray.io/gang-scheduling-enabled": "true"}
VOLCANO = {"schedulerName": "gpubus", "tasks": [{"replicas": 5, "template": template(gpu=1)}]}
GANGS = {
    "the second group does not fit": (leader_worker_set(2, 3), 3),
    "the leader starts alone": (leader_worker_set(1, 5, startupPolicy="LeaderReady"), 4),
    "a PodGroup that fits": (pod_group_and_job_set(4), 4),
    "a PodGroup that does not": (pod_group_and_job_set(5), 0),
    "Ray": (custom("ray.io", "RayCluster", ray_cluster(replicas=5), RAY_GANG), 0),
    "Kubeflow": (pytorch_job(4, runPolicy={"schedulingPolicy": {"minAvailable": 5}}), 0),
    "Kubeflow without a gang": (pytorch_job(4), 4),
    "Volcano": (custom("batch.volcano.sh", "Job", VOLCANO), 0),
    "Volcano with a minimum": (custom("batch.volcano.sh", "Job", VOLCANO | {"minAvailable": 2}), 4),
}


@pytest.mark.parametrize(("objects", "placed"), GANGS.values(), ids=GANGS)
def test_gangs_start_whole_or_not_at_all(plan, objects, placed):
    statuses = [one["status"] for one in pods_of(plan(objects))]
    assert statuses.count("placed") == placed and set(statuses) <= {"placed", "pending"}


def test_strict_and_files_without_pods(plan):
    rule = custom("kyverno.io", "ClusterPolicy", {"pattern": {"containers": [{"name": "*"}]}})
    nothing = plan(rule)
    assert pods_of(nothing) == [] and "The files hold no pod" in nothing.stderr
    for objects, error in (
        (rule, "there is no pod to plan"),
        (
            [pod("fits", gpu=1), pod("waits", gpu=3)],
            "1 of 2 pods would not start, such as default/w",
        ),
        (pod("refused", **{"nvidia.com/gpumen": 1}), "1 of 1 pod would not start"),
    ):
        strict = plan(objects, "--strict")
        assert (
            strict.exit_code == 1 and error in strict.stderr and "pods" in json.loads(strict.stdout)
        )


def test_mistakes_inside_other_kinds_are_placed(plan):
    text = json.dumps(pytorch_job(2)).replace("resources", "resorces")
    error = plan(json.loads(text)).stderr
    assert "in spec.pytorchReplicaSpecs.Master.template" in error and "mean resources?" in error
    assert "Worker, at replicas: expected a whole number" in plan(pytorch_job("two")).stderr
    lower_case = leader_worker_set(1, 2) | {"kind": "leaderworkerset"}
    assert "did you mean LeaderWorkerSet?" in plan(lower_case).stderr
    assert "over the limit of 500000 pods" in plan(leader_worker_set(500_000, 10_000)).stderr


@pytest.mark.slow
def test_the_live_fleet_plans_daemon_sets_and_gangs_alike(nats, gpubus, plan):
    Services(gpubus, *FLEET)
    for objects in (daemon_set(), leader_worker_set(2, 3), pod_group_and_job_set(4)):
        live = gpubus.json("plan", "-", stdin=json.dumps(objects))["pods"]
        offline = pods_of(plan(objects))
        assert [(p["name"], p["status"]) for p in live] == [
            (p["name"], p["status"]) for p in offline
        ]
    assert (
        "skipped the DaemonSets" in gpubus.run("submit", "-", stdin=json.dumps(daemon_set())).stderr
    )
