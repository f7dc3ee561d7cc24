"""Each of the doctor's checks, passing and failing."""

import json
import sys

import pytest
from msgspec.structs import replace

from gpubus.protocol.inventory import Delivery
from gpubus_cli.doctor.cluster import judge_version
from gpubus_cli.doctor.rights import DRA_RIGHTS, RIGHTS, Right
from gpubus_cli.doctor.visible_devices import check_visible_devices
from tests.allocator.builders import card, inventories, node
from tests.allocator.site import Site
from tests.cli.services import Services, publish_fleet
from tests.delivery import driver, other_plugin
from tests.packaging import chart
from tests.rig import wait_until
from tests.rig.command import GPUBUS
from tests.rig.nats import SecureNats
from tests.rig.node import Node
from tests.standins.nvml import NvmlMachine

SWITCH = "accept-nvidia-visible-devices-envvar-when-unprivileged"


def findings(text):
    """By check, its findings as lines."""
    found = {}
    for one in json.loads(text)["findings"]:
        assert one["fix"] or one["status"] in ("ok", "skipped")
        line = f"{one['status']}: {one['message']} {one['fix']}".strip()
        found[one["check"]] = f"{found.get(one['check'], '')}\n{line}".strip()
    return found


@pytest.fixture
def doctor(gpubus, tmp_path):
    """Away from this machine's own kubelet and driver."""

    def doctor(*flags, env=None):
        away = "--kubelet-dir", tmp_path, "--driver-root", tmp_path
        result = gpubus.run("doctor", *away, *flags, "-o", "json", env=env, check=False)
        assert result.returncode == ('"failed"' in result.stdout), result.stderr
        return findings(result.stdout)

    return doctor


@pytest.mark.slow
def test_the_bus_and_the_services(gpubus, doctor, tmp_path):
    with SecureNats(tmp_path) as nats:
        gpubus.env |= nats.env("viewer")
        wrong = doctor(env={"GPUBUS_NATS_USER": "operator"})
        assert wrong["bus"].startswith("failed") and "check --nats-user" in wrong["bus"]
        empty = doctor()
        assert empty["bus"].startswith("ok")
        assert all(empty[name].startswith("failed") for name in ("health", "allocator", "agents"))

        Services(gpubus, node("n", card()), env_of=nats.env)
        well = doctor()
        assert {line.partition(":")[0] for line in well.values()} == {"ok", "skipped"}
        assert all(well[name].startswith("ok") for name in ("health", "allocator", "agents"))
        assert doctor(env=nats.env("agent"))["health"].startswith("skipped")


@pytest.mark.slow
def test_limits_and_stuck_agents(nats, gpubus, doctor):
    (simulated,) = inventories(node("n", card()))
    gpubus.start("health")

    def with_delivery(**fields):
        publish_fleet(nats.url, [replace(simulated, simulated=False, delivery=Delivery(**fields))])
        return doctor()

    assert with_delivery(enforcement="mps")["limits"] == "ok: Enforced on 1 node."
    assert with_delivery(enforcement="none")["limits"].startswith(
        "warning: With --enforcement none"
    )
    found = with_delivery(serving=False, problem="CDI is off")
    assert found["limits"].startswith("failed: Nothing enforces limits on n")
    assert found["agents"].startswith("failed: No pod is placed on n: CDI is off.")


def rights_in(objects, account):
    return {
        Right(verb, resource, group, name, kind == "Role")
        for kind in ("ClusterRole", "Role")
        for rule in objects.get((kind, account), {}).get("rules", [])
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        for name in rule.get("resourceNames", [""])
    }


@pytest.mark.parametrize("delivery", ["device-plugin", "dra"])
def test_the_chart_grants_exactly_the_rights_that_are_checked(delivery):
    objects = chart.render(agent={"delivery": delivery})
    for account, rights in RIGHTS.items():
        more = DRA_RIGHTS.get(account, ()) if delivery == "dra" else ()
        assert rights_in(objects, account) == {*rights, *more}


def test_the_cluster(cluster, nats, gpubus, doctor, tmp_path, request):
    site = Site(cluster, gpubus, tmp_path)
    site.start(node("n", card()))
    cluster.ensure_namespace(chart.NAMESPACE)
    for (kind, name), one in chart.render().items():
        if name in RIGHTS and (kind == "ServiceAccount" or "Role" in kind):
            one["metadata"]["namespace"] = chart.NAMESPACE
            cluster.create(one)
            request.addfinalizer(lambda k=kind, n=name: cluster.delete(k, n, chart.NAMESPACE))

    found = doctor("--kubeconfig", cluster.kubeconfig)
    assert found["api-server"].startswith("ok: Kubernetes v1.34")
    assert found["rights"].splitlines() == [
        "ok: gpubus/gpubus-allocator may do all that the allocator does.",
        "ok: gpubus/gpubus-agent may do all that the agent does.",
    ]
    assert found["webhook"].startswith("failed: A GPU pod in default is left to default-scheduler")

    site.enable_webhook()
    fewer = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
    cluster.patch("ClusterRole", "gpubus-agent", {"rules": fewer})
    found = doctor("--kubeconfig", cluster.kubeconfig)
    assert found["webhook"] == "ok: A GPU pod in default is sent to gpubus."
    assert "failed: The agent needs to list nodes, watch nodes;" in found["rights"]
    assert cluster.list("Pod") == []

    path = cluster.path("ServiceAccount", "gpubus-agent", chart.NAMESPACE, "token")
    token = cluster.request("POST", path, {"spec": {}})["status"]["token"]
    as_agent = doctor("--kubeconfig", cluster.write_kubeconfig("agent", token))
    assert as_agent["rights"].startswith("failed: The agent needs to list nodes")
    assert as_agent["webhook"].startswith("skipped")
    stranger = doctor("--kubeconfig", cluster.write_kubeconfig("stranger", "wrong"))
    assert stranger["api-server"].startswith("failed: It cannot be used: 401")

    site.allocator.kill()
    refused = doctor("--kubeconfig", cluster.kubeconfig)["webhook"]
    assert refused.startswith("failed: Pods that ask for a GPU are refused")


def test_an_old_kubernetes():
    assert judge_version("v1.33.9+k3s1", "me").status == "failed"
    assert judge_version("v1.100.0-eks-1", "me").status == "ok"


def test_a_node(cluster, make_namespaces, nats, gpubus, tmp_path):
    machine = NvmlMachine(tmp_path / "machine")
    machine.add_card("GPU-a")
    gpubus.start("health")
    env = machine.env | {"GPUBUS_NATS_URL": nats.url, "GPUBUS_ENFORCEMENT": "none"}
    with make_namespaces("node-1") as namespaces, Node(namespaces, cluster) as real:

        def inside(name, *command):
            return namespaces.process(name, command, network=False, env=env)

        def doctor():
            with inside("doctor", GPUBUS, "doctor", "--host-root", tmp_path, "-o", "json") as run:
                run.wait()
                return findings(
                    next(x for x in run.output.splitlines() if x.startswith('{"findings'))
                )

        assert "run `nvidia-ctk cdi generate" in doctor()["cdi"]
        real.path("/run/cdi").mkdir(exist_ok=True)
        real.path("/run/cdi/nvidia.yaml").write_text(driver.toolkit_spec(machine))
        flags = "--node", real.name, "--kubeconfig", cluster.kubeconfig
        with inside("agent", GPUBUS, "node-agent", *flags) as agent:
            agent.wait_for_output('"serving": true')
            well = doctor()
            assert well["driver"] == "ok: Driver 580.65.06 sees 1 card."
            assert all(
                well[name].startswith("ok") for name in ("cdi", "plugins", "visible-devices")
            )

            with inside("rival", sys.executable, other_plugin.__file__, "GPU-a", "GPU-b") as rival:
                rival.wait_for_output("listed")
                wait_until(lambda: real.allocatable("nvidia.com/gpu") == 2)
                rivalry = doctor()["plugins"]  # before a fault makes the agent list its tokens anew
                real.switch_cdi(False)
                machine.driver.driver_loaded = 0
                write(tmp_path, "etc/containerd/config.toml", CONTAINERD.format("/usr/bin"))
                ill = doctor()
    assert ill["driver"].startswith("failed: No GPU driver")
    assert ill["cdi"].endswith("CDI is switched off in containerd. set enable_cdi = true.")
    assert rivalry.startswith("failed") and "at other.sock" in rivalry
    assert ill["visible-devices"].startswith("warning")


CONTAINERD = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
  BinaryName = "{}/nvidia-container-runtime"
"""


def write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


@pytest.mark.parametrize(
    ("runtime", "text", "toolkit"),
    [
        ("etc/containerd/config.toml", CONTAINERD.format("/usr/bin"), "etc"),
        (
            "etc/containerd/conf.d/99-nvidia.toml",
            CONTAINERD.format("/usr/local/nvidia/toolkit"),
            "usr/local/nvidia/toolkit/.config",
        ),
        (
            "etc/crio/crio.conf.d/99",
            "runtime_path = '/usr/bin/nvidia-container-runtime.cdi'",
            "etc",
        ),
    ],
)
def test_a_runtime_that_obeys_visible_devices(tmp_path, runtime, text, toolkit):
    config = f"{toolkit}/nvidia-container-runtime/config.toml"
    write(tmp_path, config, f"#{SWITCH} = false\n")
    write(tmp_path, runtime, "#" + text.replace("\n", "\n#"))
    assert check_visible_devices(tmp_path).status == "ok"
    write(tmp_path, runtime, text)
    found = check_visible_devices(tmp_path)
    assert found.status == "warning" and f"at the top of /{config}" in found.fix
    write(tmp_path, config, f"{SWITCH} = false\n")
    assert check_visible_devices(tmp_path).status == "ok"
    write(tmp_path, config, "broken")
    assert check_visible_devices(tmp_path).status == "warning"
