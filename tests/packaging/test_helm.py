"""One installation's life on a real kubelet. The tests run in order, and build on each other."""

import base64
import contextlib
import json
import socket
import ssl

import nats
import pytest
import trustme

from gpubus import subscribe
from gpubus.base.settings import BusSettings
from gpubus_cli.install.nats_server import find_nats_server
from tests.delivery import driver
from tests.delivery.pods import assigned, container, gpu, pod, simple
from tests.packaging import chart, images, monitoring
from tests.packaging.chart import NAMESPACE
from tests.packaging.gpu_operator import install_gpu_operator_files
from tests.packaging.installation import SLOW_S, Installation, save_images
from tests.rig import Process, wait_until
from tests.rig.namespaces import ADDRESS
from tests.rig.network import fetch
from tests.rig.whole_cluster import whole_cluster

pytestmark = pytest.mark.timeout(900)

CARDS = [{"uuid": f"GPU-{name}", "model": "NVIDIA L4", "memory": 24576} for name in "ab"]
SIMULATED = {"simulation": {"devices": CARDS}}
ALLOCATOR = f"gpubus-allocator.{NAMESPACE}.svc"


@pytest.fixture(scope="module")
def installed(docker, make_namespaces, tmp_path_factory):
    archive = save_images(docker, tmp_path_factory.mktemp("images") / "images.tar")
    find_nats_server()  # fetched while there is a network
    with make_namespaces("node-1") as namespaces, whole_cluster(namespaces) as node:
        node.load(archive)
        archive.unlink()
        installation = Installation(node)
        installation.install(**SIMULATED)
        yield installation


@pytest.fixture
def site(installed):
    yield installed
    installed.print_state()


def runs(site):
    """Each workload pod's container, which a restart would replace."""
    pods = site.cluster.list("Pod", "default")
    statuses = {one["metadata"]["name"]: one["status"]["containerStatuses"][0] for one in pods}
    assert statuses
    assert all("running" in status["state"] for status in statuses.values())
    return {name: status["containerID"] for name, status in statuses.items()}


def restarts(pods):
    return {
        one["metadata"]["uid"]: sum(s["restartCount"] for s in one["status"]["containerStatuses"])
        for one in pods
    }


def start_through_both_schedulers(site, suffix):
    for scheduler, named in (("gpubus", None), ("gpubus-extended", "gpubus-extended")):
        wanted = simple(f"{scheduler}-{suffix}", gpu(1, 2000))
        started, seen = site.start(wanted, named)
        assert started["spec"]["schedulerName"] == scheduler
        assert seen.devices == [device["device"] for device in assigned(started)["app"]]
        assert seen.env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "2000m"


def tls_context(site, folder, client=None):
    context = ssl.create_default_context(cadata=site.secret("allocator-tls")["ca.crt"].decode())
    if client:
        secret = site.secret(client)
        (folder / "client.pem").write_bytes(secret["tls.crt"] + secret["tls.key"])
        context.load_cert_chain(folder / "client.pem")
    return context


def login(site, folder, role):
    secret = site.secret(f"login-{role}")
    for name, data in secret.items():
        (folder / name).write_bytes(data)
    return BusSettings(
        nats_url="nats://127.0.0.1:4222",
        nats_user=secret["username"].decode(),
        nats_password_file=folder / "password",
        nats_ca=folder / "ca.crt",
    )


def port_forward(site, folder, target, port):
    command = [chart.program("kubectl"), "-n", NAMESPACE, "port-forward", target, port]
    env = {"KUBECONFIG": site.cluster.kubeconfig, "HOME": folder}
    return Process(command, folder / "forward.log", env=env, ready=lambda p: "Forward" in p.output)


def test_one_install_starts_gpu_pods_through_both_schedulers(site):
    start_through_both_schedulers(site, "first")
    assert set(restarts(site.pods()).values()) == {0}
    assert not [one for one in site.pods() if "forbidden" in site.log(one).lower()]

    def running_holders():
        found = site.cluster.list("Pod", NAMESPACE, labelSelector="gpubus.dev/stand-in=card")
        return [one["metadata"]["name"] for one in found if one["status"]["phase"] == "Running"]

    (holder,) = wait_until(running_holders, timeout_s=SLOW_S / 2, interval_s=0.5)
    assert "NVIDIA_VISIBLE_DEVICES=void" in site.kubectl("exec", holder, "--", "env").split()


async def test_a_subscriber_with_the_ready_made_login_hears_of_a_fault(site, tmp_path):
    taken = assigned(site.cluster.get("Pod", "gpubus-first"))["app"][0]["gpu"]
    site.gpubus("inject", "--node=node-1", f"--gpu={taken}", "--xid=79")
    with port_forward(site, tmp_path, "svc/gpubus-nats", 4222):
        messages = subscribe(login(site, tmp_path, "subscriber"), gpu=taken, last_state=True)
        async with contextlib.aclosing(messages):
            assert (await anext(messages)).state == "unhealthy"

    started, _ = site.start(simple("after-fault", gpu(1, 2000)))
    assert assigned(started)["app"][0]["gpu"] != taken
    wait_until(lambda: "GPUUnhealthy" in json.dumps(site.cluster.events("gpubus-first")))


def test_a_pod_that_asks_for_nothing_runs_with_the_runtimes_variables_overridden(site):
    greedy = simple("greedy", nodeName="node-1")
    greedy["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    _, seen = site.start(greedy)
    assert (seen.env["NVIDIA_VISIBLE_DEVICES"], seen.env["ASCEND_VISIBLE_DEVICES"]) == ("void", "")


def test_the_console_serves_the_dashboard(site, tmp_path):
    with port_forward(site, tmp_path, "deploy/gpubus-console", 8080):
        wait_until(lambda: "node-1" in fetch("http://127.0.0.1:8080/api/fleet"))


def test_rules_and_dashboard_use_only_metrics_that_the_services_export(site):
    # Some series appear only with their first case: a waiting pod, and a refused write.
    site.cluster.create(simple("too-large", gpu(1, 10**6)))
    with site.bindings_refused():
        site.cluster.create(simple("unbindable", gpu(1, 1000)))
        wait_until(lambda: "denied" in "".join(map(site.log, site.pods("allocator"))))
        site.cluster.delete("Pod", "unbindable")

    def all_exported():
        pods = [one for name in ("agent", "health", "allocator") for one in site.pods(name)]
        assert not monitoring.unknown_names([site.metrics(one) for one in pods])
        return True

    wait_until(all_exported, interval_s=0.5)
    site.cluster.delete("Pod", "too-large")


async def test_nats_wants_tls_and_a_login(site):
    address = site.pods("nats")[0]["status"]["podIP"]
    with socket.create_connection((address, 4222)) as plain:
        info = json.loads(plain.makefile().readline().removeprefix("INFO "))
    assert (info["tls_required"], info["auth_required"]) == (True, True)
    context = ssl.create_default_context(cadata=site.secret("nats-tls")["ca.crt"].decode())
    client = nats.NATS()
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await client.connect(
            f"nats://{address}:4222", tls=context, tls_hostname="localhost", allow_reconnect=False
        )
    await client.close()


def test_only_the_schedulers_certificate_opens_the_extender(site, tmp_path):
    def answers(client):
        address = site.pods("allocator")[0]["status"]["podIP"], 9444
        context = tls_context(site, tmp_path, client)
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(socket.create_connection(address), server_hostname=ALLOCATOR) as s,
        ):
            s.sendall(b"POST /filter HTTP/1.0\r\n\r\n")
            return s.recv(4) == b"HTTP"
        return False

    assert [answers(one) for one in ("scheduler-tls", "nats-tls", None)] == [True, False, False]


def test_an_upgrade_to_three_nats_servers_keeps_pods_secrets_and_faults(site):
    expected = site.states()
    assert sorted(expected.values()) == ["healthy", "unhealthy"]
    before = wait_until(lambda: runs(site))
    secret = site.secret("nats-users")
    agent = site.pods("agent")[0]["metadata"]["name"]

    site.install(nats={"servers": 3}, **SIMULATED)

    assert site.pods("agent")[0]["metadata"]["name"] != agent
    assert site.secret("nats-users") == secret
    wait_until(lambda: site.states() == expected, timeout_s=SLOW_S / 2, interval_s=1)
    for one in site.pods("nats"):
        state = json.loads(fetch(f"http://{one['status']['podIP']}:8222/jsz"))
        assert state["meta_cluster"]["cluster_size"] == 3
    start_through_both_schedulers(site, "upgraded")
    assert before.items() <= wait_until(lambda: runs(site)).items()
    # A NATS server that misses the first election is restarted by its probe; nothing else may be.
    for component in ("agent", "health", "allocator", "scheduler", "console"):
        assert set(restarts(site.pods(component)).values()) == {0}


def test_renewed_certificates_and_passwords_need_no_restart(site, tmp_path):
    before = restarts(site.pods())
    renewed = ("allocator-tls", "scheduler-tls", "nats-tls")
    old = {name: site.secret(name)["tls.crt"] for name in renewed}
    for name in (*renewed, "login-operator", "login-agent"):
        patch = json.dumps({"data": {"tls.crt": None, "password": None}})
        site.kubectl("patch", "secret", f"gpubus-{name}", "--type=merge", "-p", patch)
    site.kubectl("create", "job", "renew", "--from=cronjob/gpubus-credentials")
    site.kubectl("wait", "job/renew", "--for=condition=Complete", f"--timeout={SLOW_S}s")
    site.refresh_volumes()
    new = {name: site.secret(name)["tls.crt"] for name in renewed}
    assert not set(old.values()) & set(new.values())

    def served(one, port):
        with socket.create_connection((one["status"]["podIP"], port)) as connection:
            if port == 4222:
                connection.recv(4096)  # NATS greets in the clear.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with context.wrap_socket(connection) as tls:
                return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True)).encode()

    for name, port in (("allocator", 9443), ("nats", 4222)):
        for one in site.pods(name):
            wanted = new[f"{name}-tls"]
            wait_until(lambda: served(one, port) == wanted, timeout_s=SLOW_S)  # noqa: B023
    (broken,) = [card for card, state in wait_until(site.states).items() if state == "unhealthy"]
    wait_until(lambda: site.gpubus("clear", "--node=node-1", f"--gpu={broken}"))
    start_through_both_schedulers(site, "renewed")
    assert before.items() <= restarts(site.pods()).items()


def test_uninstall_leaves_running_pods_and_nothing_else(site):
    before = wait_until(lambda: runs(site))
    chart.run("helm", "uninstall", "gpubus", kubeconfig=site.cluster.kubeconfig)
    for kind in ("MutatingWebhookConfiguration", "ValidatingAdmissionPolicy", "Secret"):
        assert not site.cluster.list(kind)
    site.kubectl("delete", "jobs", "--all")
    wait_until(lambda: not site.cluster.list("Pod", NAMESPACE), timeout_s=SLOW_S, interval_s=0.5)
    assert runs(site) == before


def test_real_hardware_under_the_gpu_operator_with_ones_own_nats(site, tmp_path):
    site.cluster.delete("Pod", grace_s=1)
    values = install_gpu_operator_files(site.node, tmp_path)
    values |= {name: {"replicas": 1} for name in ("health", "allocator", "scheduler")}
    values |= {"console": {"enabled": False}, "nats": {"externalUrl": f"nats://{ADDRESS}:4223"}}
    site.kubectl("label", "node", "node-1", "nvidia.com/gpu.present=true")
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert(ADDRESS).private_key_and_cert_chain_pem.write_to_path(pem)
    trusted = {"ca.crt": base64.b64encode(authority.cert_pem.bytes()).decode()}
    metadata = {"name": "gpubus-nats-tls", "namespace": NAMESPACE}
    site.cluster.create({"kind": "Secret", "metadata": metadata, "data": trusted})

    chart.install(site.cluster, **values)
    users = wait_until(lambda: site.secret("nats-users"))["users.conf"].decode()
    (tmp_path / "nats.conf").write_text(f'{users}tls {{cert_file: "{pem}", key_file: "{pem}"}}')
    server = [find_nats_server(), "-js", "-sd", tmp_path, "-a", ADDRESS, "-p", 4223]
    with Process([*server, "-c", tmp_path / "nats.conf"], tmp_path / "own-nats.log"):
        report = container("app", gpu(1, 3000), extra="cat /usr/local/vgpu/libvgpu.so; echo")
        _, seen = site.start(pod("real", report))
        assert {"/dev/nvidia0", *driver.CONTROL_NODES} <= seen.nodes
        assert images.HAMI_LIBRARY in seen.lines
        assert not site.pods("nats")
        assert set(restarts(site.pods("agent")).values()) == {0}

        site.cluster.delete("Pod", grace_s=1)
        values["agent"]["delivery"] = "dra"
        site.install(**values)
        request = {"name": "card", "exactly": {"deviceClassName": "gpu.gpubus.dev"}}
        claim = {"metadata": {"name": "card"}, "spec": {"devices": {"requests": [request]}}}
        site.cluster.create({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"} | claim)
        app = container("app", resources={"claims": [{"name": "card"}]})
        claims = [{"name": "card", "resourceClaimName": "card"}]
        _, seen = site.start(pod("claiming", app, resourceClaims=claims))
        assert "/dev/nvidia0" in seen.nodes
