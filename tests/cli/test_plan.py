"""`gpubus plan` on a fleet file, and the manifests that it reads."""

import json
import subprocess

import pytest
import yaml
from kubernetes import client

from gpubus.base.validation import check_spelling
from gpubus.kube import objects
from gpubus_cli import workloads
from tests.allocator.builders import card, node, pod, quota, write_fleet
from tests.cli.services import ROOT
from tests.rig.programs import program


def workload(kind, name, **spec):
    template = pod("", mib=1000, labels={"app": name})
    template["spec"]["restartPolicy"] = "Never" if kind == "Job" else "Always"
    selector = {} if kind == "Job" else {"selector": {"matchLabels": {"app": name}}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": {key: template[key] for key in ("metadata", "spec")}}
        | selector
        | spec,
    }


@pytest.fixture
def run_plan(invoke, tmp_path):
    fleet = write_fleet(tmp_path / "fleet.json", [node("n", card("GPU-a", replicas=50))])

    def run_plan(text):
        (tmp_path / "pods.yaml").write_bytes(text.encode())
        return invoke("plan", "--fleet", fleet, tmp_path / "pods.yaml", "-o", "json")

    return run_plan


def outcomes(result):
    assert result.exit_code == 0, result.output
    return {one["name"]: one["status"] for one in json.loads(result.stdout)["pods"]}


def test_the_examples(invoke):
    examples = ROOT / "examples"
    result = invoke("plan", "--fleet", examples / "fleet.yaml", examples / "pods.yaml")
    assert [line.split()[1] for line in result.stdout.splitlines()] == ["STATUS"] + ["placed"] * 6


def test_workloads_lists_and_several_documents(run_plan):
    service = {"kind": "Service", "metadata": {"name": "s"}}
    documents = [
        workload("Deployment", "web", replicas=2),
        None,
        workload("Deployment", "off", replicas=0),
        workload("StatefulSet", "db"),
        workload("Job", "batch", parallelism=5, completions=2),
        workload("Job", "later", suspend=True),
        {"kind": "List", "items": [service, service, pod("huge", mib=30000)]},
        {
            "kind": "PodList",
            "items": [{k: v for k, v in pod("bare", mib=1).items() if k != "kind"}],
        },
        pod("done", gpu=1) | {"status": {"phase": "Succeeded"}},
        quota(mib=10, namespace="small"),
        pod("over", mib=11, namespace="small"),
    ]
    result = run_plan(yaml.safe_dump_all(documents))
    placed = dict.fromkeys(["web-0", "web-1", "db-0", "batch-0", "batch-1", "bare"], "placed")
    assert outcomes(result) == placed | {"huge": "pending", "over": "refused"}
    assert result.stderr == (
        "skipped 1 Deployment that is suspended or has no replicas, "
        "1 Job that is suspended or has no replicas, 2 Service, 1 finished Pod\n"
    )


def test_what_kubectl_prints(cluster, run_plan):
    for one in (workload("Deployment", "web", replicas=2), workload("Job", "batch")):
        cluster.create(one)
    counted = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 10000}
    cluster.create(pod("alone", **counted, annotations={"note": "\N{ROCKET}\tyes"}))
    try:
        for form in ("yaml", "json"):
            get = [program("kubectl"), f"--kubeconfig={cluster.kubeconfig}", "get", f"-o={form}"]
            text = subprocess.check_output([*get, "all", "--show-managed-fields"], text=True)
            result = run_plan(text)
            assert outcomes(result) == dict.fromkeys(
                ["alone", "web-0", "web-1", "batch-0"], "placed"
            )
            assert (
                json.loads(result.stdout)["pods"][0]["containers"]["app"][0]["memory_mib"] == 10000
            )
    finally:
        cluster.delete("Deployment", "web")
        cluster.request("DELETE", cluster.path("Job", "batch"), {"propagationPolicy": "Background"})


def test_a_workload_listed_beside_its_pods_counts_once(run_plan):
    owner, child = workload("StatefulSet", "db"), pod("db-0", mib=1)
    owner["metadata"]["uid"] = "1"
    child["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "uid": "1"}]
    assert outcomes(run_plan(json.dumps([owner, child]))) == {"db-0": "placed"}


CLEAN = """\
kind: Pod
metadata: {name: p}
spec:
  containers:
    - name: app
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 4096
"""
SAVED = {
    "CRLF and a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty documents and comments": f"# mine\n---\n---\n{CLEAN}  # done\n---\n",
    "numbers in quotes": CLEAN.replace("1\n", "'1'\n").replace("4096", '"4096"'),
    "a quantity": CLEAN.replace("4096", "4Gi"),
    "keys without values": CLEAN + "      env:\n  nodeSelector:\n",
    "anchors": "x: &one {nvidia.com/gpu: 1}\n" + CLEAN.replace("nvidia.com/gpu: 1", "<<: *one"),
    "JSON with tabs and escapes": json.dumps(
        yaml.safe_load(CLEAN) | {"note": "\N{ROCKET} \\ud83d\\ude80"}, indent="\t"
    ).replace("/", "\\/"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(run_plan, text):
    (one,) = json.loads(run_plan(text).stdout)["pods"]
    assert one["requests"] == {"gpubus.dev/share": 1, "nvidia.com/gpumem": 4096}
    assert one["containers"]["app"][0]["memory_mib"] == 4096


@pytest.mark.parametrize(
    ("wrong", "right", "error"),
    [
        (
            "resorces",
            "resources",
            "at spec.containers[0]: unknown key resorces; did you mean resources?",
        ),
        ("limtis", "limits", "containers[0].resources: unknown key limtis; did you mean limits?"),
        ("Spec", "spec", "unknown key Spec; did you mean spec?"),
        ("pod\n", "Pod\n", "no kind is named 'pod'; did you mean Pod?"),
        ("\uff30od\n", "Pod\n", "no kind is named"),
        ("knd", "kind", "it needs a `kind`"),
        ("name: P", "name: p", "metadata.name is 'P'"),
        (
            "\tcontainers",
            "  containers",
            "line 4: found character that cannot start any token; indent",
        ),
        ("{name: p, ownerReferences: 1}", "{name: p}", "ownerReferences: expected a list, got '1'"),
    ],
)
def test_mistakes_are_placed_and_named(run_plan, wrong, right, error):
    result = run_plan(CLEAN.replace(right, wrong))
    assert result.exit_code == 1 and "pods.yaml" in result.stderr and error in result.stderr


def test_a_misspelt_resource_or_policy_refuses_its_pod(run_plan):
    policy = {"hami.io/node-scheduler-policy": "sprad"}
    pods = [pod("a", **{"nvidia.com/gpumen": 1}), pod("b", gpu=1, annotations=policy)]
    first, second = (
        one["message"] for one in json.loads(run_plan(json.dumps(pods)).stdout)["pods"]
    )
    assert "container app" in first and first.endswith("did you mean nvidia.com/gpumem?")
    assert "hami.io/node-scheduler-policy" in second and "did you mean spread?" in second


@pytest.mark.parametrize(
    ("struct", "models"),
    [
        (objects.Pod, "Pod"),
        (objects.Metadata, "ObjectMeta"),
        (objects.PodSpec, "PodSpec"),
        (objects.Container, "Container"),
        (objects.Resources, "ResourceRequirements"),
        (objects.EnvVar, "EnvVar"),
        (objects.Port, "ContainerPort"),
        (objects.SecurityContext, "SecurityContext"),
        (objects.Toleration, "Toleration"),
        (objects.PodAffinityTerm, "PodAffinityTerm"),
        (objects.OwnerReference, "OwnerReference"),
        (objects.QuotaSpec, "ResourceQuotaSpec"),
        (workloads._WorkloadSpec, "DeploymentSpec StatefulSetSpec JobSpec ReplicaSetSpec"),
    ],
)
def test_no_real_field_is_taken_for_a_misspelling(struct, models):
    for model in models.split():
        names = getattr(client, f"V1{model}").attribute_map.values()
        assert len(names) > 1
        check_spelling(dict.fromkeys(names, ""), struct, model)


def test_too_many_pods_and_twins_are_refused(run_plan):
    many = workload("Deployment", "web", replicas=workloads.MAX_PODS + 1)
    assert "replicas: expected a whole number <= 500000" in run_plan(json.dumps(many)).stderr
    assert "the Job needs a metadata.name" in run_plan(json.dumps(workload("Job", ""))).stderr
    assert "two pods are named default/p" in run_plan(f"{CLEAN}---\n{CLEAN}").stderr
