"""What the chart renders."""

import json
import re
import subprocess

import pytest
import yaml

from gpubus.model.ascend import load_chips
from gpubus.pods.resource_names import ResourceNames, ResourceSettings
from gpubus_cli.commands.credentials import SECRETS
from gpubus_cli.main import main
from tests.packaging import chart, images
from tests.packaging.chart import pod_specs, render
from tests.rig.containers import NATS_IMAGE

pytestmark = pytest.mark.slow

PROMETHEUS = "--api-versions=monitoring.coreos.com/v1"
CHIP = {"model": "Ascend950", "chip_name": "950", "memory_mib": 1024, "capacity_mib": 1024}
UNUSUAL = {
    "agent": {"delivery": "dra", "runtimeSocket": "/run/x/y.sock", "settings": {"replicas": 4}},
    "allocator": {"settings": {"evict-running": True, "starvation-seconds": 1000000}},
    "health": {"settings": {"xid-actions": ["13=reset_gpu", "31=ignore"]}},
    "ascend": {"chips": [CHIP], "superpod": False},
    "enforcement": {"mode": "mps"},
    "nats": {"servers": 3, "persistence": {"enabled": True}},
    "ownSecrets": ["logins", "allocator-tls"],
}


def containers(spec):
    return [*spec.get("initContainers", ()), *spec["containers"]]


def names(objects, kind):
    return {name for its_kind, name in objects if its_kind == kind}


@pytest.mark.parametrize("values", [{}, UNUSUAL])
def test_two_renderings_are_identical(values):
    assert chart.template(PROMETHEUS, **values) == chart.template(PROMETHEUS, **values)


def test_helm_lint_finds_nothing():
    flags = ["--strict", "--set=image.repository=gpubus", "--kube-version=1.34.0"]
    assert "0 chart(s) failed" in chart.run("helm", "lint", chart.CHART, *flags)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"alocator": {}}, "alocator"),
        ({"nats": {"servers": 2}}, "nats/servers"),
        ({"nats": {"externalUrl": "nats://user:secret@host"}}, "nats/externalUrl"),
        ({"enforcement": {"mode": "hami"}}, "enforcement/mode"),
        ({"agent": {"stateDir": "state"}}, "agent/stateDir"),
        ({"health": {"settings": {"--silence-seconds": 9}}}, "--silence-seconds"),
    ],
)
def test_a_bad_value_is_named(values, named):
    with pytest.raises(chart.CommandError, match=re.escape(named)):
        render(**values)


def test_every_flag_is_one_that_its_command_has():
    parsed = {}
    for component, spec in pod_specs(render(**UNUSUAL)).items():
        if component not in ("nats", "scheduler"):
            name, *flags = spec["containers"][0]["args"]
            parsed[component] = main.get_command(None, name).make_context(name, flags).params
    assert parsed["allocator"]["evict_running"] is True
    assert parsed["allocator"]["ascend_superpod"] is False
    assert parsed["allocator"]["starvation_seconds"] == "1000000"
    assert parsed["health"]["xid_actions"] == "13=reset_gpu,31=ignore"
    assert parsed["agent"]["enforcement"] == "mps"


def test_only_the_agent_has_host_access_or_is_root():
    specs = pod_specs(render())
    assert set(specs) == {
        "agent",
        "health",
        "allocator",
        "scheduler",
        "nats",
        "console",
        "credentials",
    }
    assert all(c["resources"]["requests"] for spec in specs.values() for c in containers(spec))
    del specs["agent"]
    for spec in specs.values():
        assert not re.search(r'"(hostPath|hostP[oI]\w+|hostNetwork|privileged)"', json.dumps(spec))
        assert spec["securityContext"]["runAsNonRoot"]
        assert all(
            c["securityContext"]["capabilities"] == {"drop": ["ALL"]} for c in containers(spec)
        )


def test_what_must_stay_up_has_two_replicas_and_a_disruption_budget():
    objects = render()
    for name in ("gpubus-health", "gpubus-allocator", "gpubus-scheduler"):
        deployment = objects["Deployment", name]["spec"]
        assert deployment["replicas"] == 2
        assert objects["PodDisruptionBudget", name]["spec"]["selector"] == deployment["selector"]


@pytest.mark.parametrize("version", ["v1.35.2", "v1.35.2-eks-3025e55", "v1.35.2+k3s1"])
def test_kube_scheduler_has_the_clusters_version(version):
    scheduler = pod_specs(render(f"--kube-version={version}"))["scheduler"]
    assert scheduler["containers"][0]["image"] == "registry.k8s.io/kube-scheduler:v1.35.2"


def test_on_gke_a_quota_admits_the_priority_classes():
    assert not names(render(), "ResourceQuota")
    objects = render("--kube-version=v1.34.1-gke.1829001")
    (scope,) = objects["ResourceQuota", "gpubus-critical-pods"]["spec"]["scopeSelector"][
        "matchExpressions"
    ]
    assert {spec["priorityClassName"] for spec in pod_specs(objects).values()} == set(
        scope["values"]
    )


def test_kube_scheduler_ignores_exactly_the_resources_that_no_node_lists(tmp_path):
    objects = render(ascend={"chips": [CHIP]}, resourceNames={"memory": "example.com/vram"})
    (tmp_path / "chips.json").write_text(objects["ConfigMap", "gpubus-files"]["data"]["chips.json"])
    settings = ResourceSettings(memory_resource="example.com/vram")
    names = ResourceNames(settings, load_chips(tmp_path / "chips.json"))
    config = yaml.safe_load(objects["ConfigMap", "gpubus-scheduler"]["data"]["config.yaml"])
    ignored = config["profiles"][0]["pluginConfig"][0]["args"]["ignoredResources"]
    assert set(ignored) == {*names.sizes, names.gpu}


@pytest.mark.parametrize(("mode", "copies"), [("hami-core", True), ("mps", False), ("none", False)])
def test_hamis_image_is_pulled_only_for_hami_core(mode, copies):
    assert ("projecthami/hami:v2.10.0" in chart.template(enforcement={"mode": mode})) == copies


def test_the_configuration_of_nvidias_plugin_reaches_the_agent():
    objects = render(agent={"nvidiaPlugin": {"configMap": "slices", "default": "any"}})
    spec = objects["DaemonSet", "gpubus-agent"]["spec"]["template"]["spec"]
    agent = spec["containers"][0]
    folder = next(m["mountPath"] for m in agent["volumeMounts"] if m["name"] == "nvidia-plugin")
    assert {f"--nvidia-plugin-config={folder}", "--nvidia-plugin-default=any"} <= set(agent["args"])
    assert {"name": "nvidia-plugin", "configMap": {"name": "slices"}} in spec["volumes"]


def test_ones_own_secrets_are_neither_made_nor_writable():
    assert names(render(), "Secret") == set(SECRETS)
    objects = render(ownSecrets=["logins", "nats-tls", "allocator-tls"])
    read, write = objects["Role", "gpubus-credentials"]["rules"]
    assert set(read["resourceNames"]) == set(SECRETS)
    assert set(write["resourceNames"]) == {"gpubus-authorities", "gpubus-nats-users"}
    assert names(objects, "Secret") == set(write["resourceNames"])


def test_network_policies_open_only_what_is_used():
    def sources(component, port):
        spec = objects["NetworkPolicy", f"gpubus-{component}"]["spec"]
        rules = [rule for rule in spec["ingress"] or () if {"port": port} in rule["ports"]]
        peers = [peer for rule in rules for peer in rule.get("from") or [None]]
        key = "app.kubernetes.io/component"
        return {peer["podSelector"]["matchLabels"][key] if peer else "anyone" for peer in peers}

    objects = render(networkPolicy={"busClients": [], "metricsClients": []})
    assert names(objects, "NetworkPolicy") == {f"gpubus-{name}" for name in pod_specs(objects)}
    assert sources("allocator", 9444) == {"scheduler", "allocator"}
    assert sources("allocator", 9443) == {"anyone"}
    assert sources("nats", 4222) == {"agent", "health", "allocator", "console"}
    assert sources("nats", 6222) == {"nats"}
    assert sources("nats", 8222) == sources("agent", 9400) == sources("allocator", 9400) == set()


def test_prometheus_objects_come_only_where_their_kinds_exist():
    assert not names(render(), "PrometheusRule")
    objects = render(PROMETHEUS, monitoring={"labels": {"release": "metrics"}})
    rule = objects["PrometheusRule", "gpubus-monitoring"]
    assert rule["spec"] == yaml.safe_load((chart.CHART / "files/rules.yaml").read_text())
    assert objects["PodMonitor", "gpubus-monitoring"]["metadata"]["labels"]["release"] == "metrics"
    dashboard = objects["ConfigMap", "gpubus-grafana-dashboard"]["data"]["gpubus.json"]
    assert json.loads(dashboard)["panels"]


def test_compose_the_chart_and_testcontainers_run_the_same_nats():
    assert pod_specs(render())["nats"]["containers"][0]["image"].endswith(f"/{images.NATS}")
    assert NATS_IMAGE == images.NATS


def test_a_state_disk_that_takes_no_writes_does_not_fail_the_init_container(tmp_path):
    [init] = chart.pod_specs(render())["agent"]["initContainers"]
    command = [part.replace("$$", "$") for part in init["command"]]
    (tmp_path / "library").write_text("new")

    def copy(source, target):
        return subprocess.run([*command, tmp_path / source, tmp_path / target]).returncode

    assert copy("library", "copy") == 0
    assert (tmp_path / "copy").read_text() == "new"
    assert copy("library", "library/unwritable") == 0
    assert copy("misspelt", "copy") != 0
