"""No card without asking: the chart's webhook and policies for it, on a real API server."""

from base64 import b64encode

import pytest

from tests.allocator.builders import card, container, node, pod
from tests.allocator.site import Site
from tests.packaging import chart
from tests.packaging.test_admission import refusal
from tests.rig import wait_until

NVIDIA, ASCEND = "NVIDIA_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES"
HIDDEN = [(NVIDIA, "void"), (ASCEND, "")]
OPTED_OUT = {"hami.io/webhook": "ignore"}
BETA = "admissionregistration.k8s.io/v1beta1"


def app(*env, security=None, **fields):
    variables = [{"name": name, "value": value} for name, value in env]
    return container(**fields) | {"env": variables, "securityContext": security or {}}


FROM_FIELD = {"name": NVIDIA, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
CHIP = "huawei.com/Ascend910B3"
CASES = [
    (pod("plain"), HIDDEN),
    (pod("init", container(), init=[container("i"), container("s", sidecar=True)]), HIDDEN),
    (pod("named", app((NVIDIA, "all"), (ASCEND, "0-7"))), HIDDEN),
    (pod("twice", app((NVIDIA, "void"), (NVIDIA, "0"))), [(NVIDIA, "void"), *HIDDEN]),
    (pod("from-field", container() | {"env": [FROM_FIELD]}), HIDDEN),
    (pod("harmless", app(("A", "b"), (NVIDIA, "none"))), [("A", "b"), (NVIDIA, "none"), HIDDEN[1]]),
    (pod("kept", container() | {"env": [FROM_FIELD | {"name": "A"}]}), [("A", ""), *HIDDEN]),
    (pod("own-label", labels=OPTED_OUT), HIDDEN),
    (pod("namespace-label", namespace="tenant"), HIDDEN),
    (pod("none-asked", gpu=0), HIDDEN),
    (pod("prebound", gpu=1, spec={"nodeName": "n"}), HIDDEN),
    (pod("only-a-size", mib=100, spec={"schedulerName": "gpubus"}), HIDDEN),
    # Another plugin may serve these, through the variable.
    (pod("card", gpu=1), [HIDDEN[1]]),
    (pod("for-hami", mib=100), [HIDDEN[1]]),
    (pod("chip", container(resources={CHIP: 1})), [HIDDEN[0]]),
    # As the GPU Operator's pods are, and dcgm-exporter in its own chart.
    (pod("validator", app((NVIDIA, "all"), security={"privileged": True})), [(NVIDIA, "all")]),
    (pod("exporter", app(security={"capabilities": {"add": ["SYS_ADMIN"]}})), []),
    (pod("excepted", app((NVIDIA, "all")), namespace="gpu-operator"), [(NVIDIA, "all")]),
]


def variables(container):
    return [(one["name"], one.get("value", "")) for one in container.get("env", [])]


def prepare(cluster):
    cluster.ensure_namespace("gpu-operator")
    cluster.ensure_namespace("tenant")
    cluster.patch("Namespace", "tenant", {"metadata": {"labels": OPTED_OUT}})


def is_in_force(cluster):
    return variables(cluster.create(pod("probe"), dryRun="All")["spec"]["containers"][0])


def check_every_case(cluster):
    wait_until(lambda: is_in_force(cluster))
    for manifest, wanted in CASES:
        spec = cluster.create(manifest, dryRun="All")["spec"]
        for one in spec["containers"] + spec.get("initContainers", []):
            assert variables(one) == wanted, manifest["metadata"]["name"]
    kept = cluster.create(CASES[6][0], dryRun="All")["spec"]["containers"][0]["env"][0]
    assert kept["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.name"
    cluster.create(pod("debugged"))
    for name in ("first", "second"):
        patch = {"spec": {"ephemeralContainers": [app((NVIDIA, "all"), name=name)]}}
        where = {"subresource": "ephemeralcontainers", "style": "strategic"}
        added = cluster.patch("Pod", "debugged", patch, **where)["spec"]["ephemeralContainers"]
    assert [variables(one) for one in added] == [HIDDEN, HIDDEN]


def test_the_webhook_hides_devices_and_its_outage_stops_only_pods_that_name_them(
    cluster, nats, gpubus, tmp_path
):
    site, objects = Site(cluster, gpubus, tmp_path), chart.render()
    site.start(node("n", card()))
    prepare(cluster)
    configuration = objects["MutatingWebhookConfiguration", "gpubus"]
    ca = b64encode(site.ca.cert_pem.bytes()).decode()
    hook = configuration["webhooks"][1]
    path = hook["clientConfig"]["service"]["path"]
    hook["clientConfig"] = {"url": f"https://127.0.0.1:{site.webhook_port}{path}", "caBundle": ca}
    for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        cluster.create(objects[kind, "gpubus-hide-devices"])
    cluster.create(configuration | {"webhooks": [hook]})
    check_every_case(cluster)

    site.allocator.stop()
    assert not is_in_force(cluster)
    wait_until(lambda: refusal(cluster.create, CASES[2][0], dryRun="All"))
    refused = [m for m, _ in CASES if "as resources" in refusal(cluster.create, m, dryRun="All")]
    assert [one["metadata"]["name"] for one in refused] == ["named", "twice", "from-field"]


@pytest.mark.slow
def test_an_api_server_with_mutating_policies_hides_devices_without_the_allocator(make_cluster):
    flags = [f"--runtime-config={BETA}=true", "--enable-aggregator-routing"]
    with make_cluster(feature_gates={"MutatingAdmissionPolicy": True}, api_flags=flags) as cluster:
        prepare(cluster)
        chart.install(cluster, admission={"namespaces": ["none"]})
        check_every_case(cluster)
