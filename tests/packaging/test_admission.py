"""The chart's webhook, policies and roles on a real API server, while none of its pods run."""

import base64
import json
import socket
import ssl

import msgspec
import pytest
import trustme
import yaml

from gpubus.pods.hami import is_assignment_annotation
from gpubus_allocator.stand_ins.manifests import TEMPLATE, PodTemplate, card_stand_in
from tests.packaging import chart
from tests.packaging.chart import NAMESPACE
from tests.rig import wait_until
from tests.rig.api import ApiError

ALLOCATOR = f"system:serviceaccount:{NAMESPACE}:gpubus-allocator"
HAMI = "system:serviceaccount:kube-system:hami-scheduler"
RECORD = "gpubus.dev/devices"
KEYS = [
    RECORD,
    *("hami.io/vgpu-devices-allocated", "hami.io/vgpu-devices-to-allocate", "hami.io/vgpu-node"),
    *("hami.io/Ascend910B3-devices-allocated", "huawei.com/Ascend910B3", "hami.io/bind-phase"),
    *("hami.io/vgpu-time", "hami.io/bind-time", "hami.io/vgpu-mig-allocations"),
    *("hami.io/gpu-scheduler-policy", "nvidia.com/use-gpuuuid", "example.com/note"),
]


@pytest.fixture(scope="module")
def api(make_cluster):
    # With this flag, a call to a Service without pods fails before any address is dialled.
    with make_cluster(api_flags=["--enable-aggregator-routing"]) as cluster:
        chart.install(
            cluster,
            admission={"otherAssigners": [HAMI], "namespaces": ["default", "opted-out", NAMESPACE]},
            resourceNames={"cores": "example.com/cores"},
            agent={"delivery": "dra"},
            nats={"servers": 3, "persistence": {"enabled": True, "storageClass": "fast"}},
        )
        wait_until(lambda: refusal(cluster.create, pod(annotations={RECORD: ""}), dryRun="All"))
        wait_until(lambda: reaches_webhook(cluster, pod({"nvidia.com/gpu": 1})))
        yield cluster


def pod(limits=None, *, name="pod", init=False, **metadata):
    plain = {"name": "plain", "image": "image"}
    asking = {"name": "asking", "image": "image", "resources": {"limits": limits or {}}}
    spec = {"initContainers": [asking], "containers": [plain]} if init else {"containers": [asking]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name} | metadata, "spec": spec}


def refusal(call, *args, **options):
    try:
        call(*args, **options)
    except ApiError as error:
        return str(error)
    return ""


def reaches_webhook(api, body):
    message = refusal(api.create, body, dryRun="All")
    assert not message or "no endpoints available" in message
    return bool(message)


def try_as(api, user, method, path, body):
    """The refusal, if any, that a user whom RBAC allows everything would get."""
    headers = {"Impersonate-User": user, "Impersonate-Group": "system:masters"}
    if method == "PATCH":
        headers["Content-Type"] = "application/merge-patch+json"
    return refusal(api.request, method, path, body, query={"dryRun": "All"}, headers=headers)


@pytest.mark.parametrize(
    ("body", "reaches"),
    [
        (pod(), False),
        (pod({"cpu": 1, "nvidia.com/hostdev": 1, "amd.com/gpu": 1}), False),
        (pod({"nvidia.com/gpu": 1}), True),
        (pod({"nvidia.com/gpu": 1}, init=True), True),
        (pod({"nvidia.com/gpumem": 1000}), True),
        (pod({"nvidia.com/gpumemory": 1000}), True),
        (pod({"nvidia.com/mig-1g.10gb": 1}), True),
        (pod({"huawei.com/Ascend910B3-memory": 1000}), True),
        (pod({"example.com/cores": 10}), True),
        (pod({"gpubus.dev/share": 1}), True),
        (pod({"nvidia.com/gpu": 1}, labels={"hami.io/webhook": "ignore"}), False),
    ],
)
def test_an_outage_blocks_only_pods_that_ask_for_accelerators(api, body, reaches):
    assert reaches_webhook(api, body) == reaches


def test_an_outage_does_not_block_gpubus_itself(api):
    for spec in chart.pod_specs(chart.render(nats={"servers": 3})).values():
        assert not reaches_webhook(api, pod(namespace=NAMESPACE) | {"spec": spec})


def test_namespaces_can_be_chosen_and_can_opt_out(api):
    for name, labels in (("unchosen", {}), ("opted-out", {"hami.io/webhook": "ignore"})):
        api.create({"kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        assert not reaches_webhook(api, pod({"nvidia.com/gpu": 1}, namespace=name))


@pytest.mark.parametrize("route", ["create", "patch", "status", "binding", "bindings"])
def test_who_may_write_assignment_annotations(api, route):
    api.create(pod(name=route))
    path = api.path("Pod", route)
    for key in KEYS:
        metadata = {"name": route, "annotations": {key: "x"}}
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": "node"}}
        call = {
            "create": ("POST", api.path("Pod"), pod(annotations={key: "x"})),
            "patch": ("PATCH", path, {"metadata": metadata}),
            "status": ("PATCH", f"{path}/status", {"metadata": metadata}),
            "binding": ("POST", f"{path}/binding", binding),
            "bindings": ("POST", api.path("Binding"), binding),
        }[route]
        guarded = {"someone": is_assignment_annotation(key), HAMI: key == RECORD, ALLOCATOR: False}
        if route == "create":
            del guarded[ALLOCATOR]  # It may create only stand-ins.
        for user, refused in guarded.items():
            message = try_as(api, user, *call)
            assert "only gpubus's allocator" in message if refused else not message, (user, key)


def test_an_assigned_pod_can_change_in_all_but_its_assignment(api):
    api.create(pod(name="assigned"))
    assigned = {"metadata": {"annotations": {RECORD: "given"}}}
    headers = as_allocator() | {"Content-Type": "application/merge-patch+json"}
    api.request("PATCH", api.path("Pod", "assigned"), assigned, headers=headers)

    def patch(metadata):
        return try_as(api, "someone", "PATCH", api.path("Pod", "assigned"), {"metadata": metadata})

    assert not patch({"labels": {"a": "b"}, "annotations": {"note": "x"}})
    for annotations in ({RECORD: "other"}, {RECORD: None}, None):
        assert RECORD in patch({"annotations": annotations})
    assert "cdi.k8s.io" in patch({"annotations": {"cdi.k8s.io/x": "nvidia.com/gpu=all"}})
    management = "management.nvidia.com/gpu=all"
    for key in ("nvidia.cdi.k8s.io", "nvidia.cdi.k8s.io/pod", "nvidia.cdi.k8s.io/container.app"):
        assert not patch({"annotations": {key: management}})
        for devices in ("nvidia.com/gpu=all", f"{management},nvidia.com/gpu=0"):
            assert "nvidia.cdi.k8s.io" in patch({"annotations": {key: devices}})


def as_allocator():
    return {"Impersonate-User": ALLOCATOR, "Impersonate-Group": "system:masters"}


@pytest.mark.parametrize(("node", "allowed"), [("own", True), ("other", False)])
def test_an_agent_writes_only_its_own_nodes_slices(api, node, allowed):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.gpubus.dev", "nodeName": node, "pool": pool}
    headers = {
        "Impersonate-User": f"system:serviceaccount:{NAMESPACE}:gpubus-agent",
        "Impersonate-Extra-authentication.kubernetes.io%2Fnode-name": "own",
    }
    body = {"metadata": {"name": node}, "spec": spec}
    message = refusal(api.request, "POST", api.path("ResourceSlice"), body, headers=headers)
    assert not message if allowed else "its own node" in message


@pytest.mark.parametrize(
    ("account", "denied"),
    [
        ("agent", ["patch pods", "patch nodes", "get secrets", "create pods"]),
        ("allocator", ["patch podtemplates", "patch nodes", "get secrets"]),
        ("scheduler", ["create pods", "patch pods", "get secrets"]),
        ("credentials", ["create secrets", "list secrets", "get secrets", "list pods"]),
    ],
)
def test_roles_stop_short(api, account, denied):
    for verb, resource in map(str.split, denied):
        spec = {
            "user": f"system:serviceaccount:{NAMESPACE}:gpubus-{account}",
            "resourceAttributes": {"namespace": NAMESPACE, "verb": verb, "resource": resource},
        }
        review = api.request("POST", api.path("SubjectAccessReview"), {"spec": spec})
        assert not review["status"]["allowed"], (verb, resource)


def test_the_allocator_makes_and_deletes_only_harmless_stand_ins(api):
    def send(method, body, name=None, namespace=NAMESPACE):
        headers = {"Impersonate-User": ALLOCATOR}
        return refusal(api.request, method, api.path("Pod", name, namespace), body, headers=headers)

    template = msgspec.convert(api.get("PodTemplate", TEMPLATE, NAMESPACE), PodTemplate)
    made = card_stand_in(template, "stand-in", "node", "nvidia.com/gpu")
    (container,) = made["spec"]["containers"]
    for change in (
        {"hostPID": True},
        {"volumes": [{"name": "v", "secret": {"secretName": "s"}}]},
        {"containers": [container | {"securityContext": {"privileged": True}}]},
        {"containers": [container | {"envFrom": [{"secretRef": {"name": "s"}}]}]},
    ):
        assert "may have no" in send("POST", made | {"spec": made["spec"] | change})
    assert "cannot create" in send("POST", made, namespace="default")
    assert "only stand-ins" in send("POST", pod())
    api.create(pod(name="other", namespace=NAMESPACE))
    assert "only stand-ins" in send("DELETE", {}, "other")
    assert not send("POST", made)
    assert not send("DELETE", {}, "stand-in")


def test_the_job_is_idempotent_under_its_own_role_and_logs_no_secret(api, gpubus):
    def stored():
        secrets = api.list("Secret", NAMESPACE, labelSelector="app.kubernetes.io/name=gpubus")
        return [*secrets, api.get("MutatingWebhookConfiguration", "gpubus")]

    path = api.path("ServiceAccount", "gpubus-credentials", NAMESPACE, "token")
    token = api.request("POST", path, {"spec": {}})["status"]["token"]
    command = ["credentials", "--kubeconfig", api.write_kubeconfig("job", token)]

    missing = gpubus.run(*command, f"--namespace={NAMESPACE}", "--own-secrets=logins", check=False)
    assert "the Secret gpubus/gpubus-login-agent has no ca.crt" in missing.stderr
    log = gpubus.run(*command, f"--namespace={NAMESPACE}").stderr
    *secrets, webhook = first = stored()
    gpubus.run(*command, f"--namespace={NAMESPACE}")

    assert stored() == first
    for hook in webhook["webhooks"]:
        assert hook["clientConfig"]["caBundle"] in json.dumps(secrets)
    private = [v for one in secrets for k, v in one["data"].items() if k.endswith(("key", "word"))]
    assert len(private) > 10
    for value in private:
        assert value not in log
        assert base64.b64decode(value).decode()[30:48] not in log


def test_kube_scheduler_takes_up_a_renewed_certificate(api, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)

    def issue(name):
        pair = authority.issue_cert(name)
        pair.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
        pair.private_key_pem.write_to_path(tmp_path / "tls.key")

    def caller():
        with context.wrap_socket(extender.accept()[0], server_side=True) as connection:
            return connection.getpeercert()["subjectAltName"][0][1]

    text = api.get("ConfigMap", "gpubus-scheduler", NAMESPACE)["data"]["config.yaml"]
    config = yaml.safe_load(text.replace("/etc/gpubus/tls", str(tmp_path)))
    config["leaderElection"]["leaderElect"] = False
    api.create_node("node")
    waiting = pod(name="waiting")
    waiting["spec"]["schedulerName"] = "gpubus-extended"
    api.create(waiting)
    issue("old")
    with socket.create_server(("127.0.0.1", 0)) as extender:
        extender.settimeout(60)
        config["extenders"][0]["urlPrefix"] = f"https://127.0.0.1:{extender.getsockname()[1]}"
        with api.scheduler(config):
            assert caller() == "old"
            issue("new")
            wait_until(lambda: caller() == "new")
