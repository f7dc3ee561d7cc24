"""The chart's PromQL, evaluated by Prometheus's own promtool."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from gpubus_cli.install.debian import cache_dir, unpack
from tests.packaging import monitoring
from tests.rig.programs import debian_13_source

pytestmark = pytest.mark.slow

CALM = {
    "gpubus_allocator_leading": 1,
    "gpubus_health_leading": 1,
    "gpubus_bus_connected": 1,
    "gpubus_silent_nodes": 0,
    "gpubus_eviction_breaker_open": 0,
    'gpubus_agent_gpus{node="n"}': 8,
    'gpubus_agent_serving{node="n"}': 1,
    'gpubus_agent_oldest_unjudged_seconds{node="n"}': 0,
    'gpubus_card_problem{state="unhealthy", reason="held"}': 1,
    'gpubus_write_failures_total{outcome="refused"}': 3,
    'gpubus_refused_messages_total{cause="malformed"}': 3,
}
TROUBLE = {
    "GpubusCardUnhealthy": {'gpubus_card_problem{state="unhealthy", reason="xid"}': 1},
    "GpubusNodesSilent": {"gpubus_silent_nodes": 2},
    "GpubusAgentNotServing": {'gpubus_agent_serving{node="n"}': 0},
    "GpubusNoAllocator": {"gpubus_allocator_leading": 0},
    "GpubusNoHealthService": {"gpubus_health_leading": 0},
    "GpubusJetStreamDiskFull": {"gpubus_jetstream_disk_full": 1},
    "GpubusClash": {'gpubus_card_problem{state="unknown", reason="uuid_clash"}': 1},
    "GpubusJournalNotWritten": {"gpubus_agent_journal_ok": 0},
    "GpubusBusDisconnected": {"gpubus_bus_connected": 0},
    "GpubusEventsUnjudged": {'gpubus_agent_oldest_unjudged_seconds{node="n"}': 300},
    "GpubusEvictionsSuspended": {"gpubus_eviction_breaker_open": 1},
    "GpubusWritesRefused": {'gpubus_write_failures_total{outcome="refused"}': "0+1"},
    "GpubusMessagesRefused": {'gpubus_refused_messages_total{cause="malformed"}': "0+1"},
    "GpubusPodsWaiting": {'gpubus_waiting_pods{reason="memory"}': 1},
}


def promtool(tmp_path, command, document):
    if not shutil.which("apt-get") and not os.environ.get("CI"):
        pytest.skip("needs apt-get, to fetch Debian's promtool")
    root = unpack(["promtool"], cache_dir() / "promtool", source=debian_13_source())
    (tmp_path / "input.yaml").write_text(yaml.safe_dump(document))
    arguments = [root / "usr/bin/promtool", command, "rules", tmp_path / "input.yaml"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def case(series, expected):
    """After 40 minutes of `series`, each query in `expected` gives these samples."""
    steps = {name: step if "+" in str(step) else f"{step}+0" for name, step in series.items()}
    checks = [
        {
            "expr": query,
            "eval_time": "40m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in found.items()],
        }
        for query, found in expected.items()
    ]
    inputs = [{"series": name, "values": f"{step}x40"} for name, step in steps.items()]
    return {"input_series": inputs, "promql_expr_test": checks}


def check(tmp_path, *cases):
    promtool(tmp_path, "test", {"rule_files": [str(monitoring.RULES)], "tests": list(cases)})


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    assert set(TROUBLE) == {rule["alert"] for rule in monitoring.rules() if "alert" in rule}
    firing = 'group by (alertname) (ALERTS{alertstate="firing"})'
    troubles = [
        case(CALM | series, {firing: {f'{{alertname="{name}"}}': 1}})
        for name, series in TROUBLE.items()
    ]
    check(tmp_path, case(CALM, {firing: {}}), *troubles)


def test_dcgm_figures_reach_each_pod_of_a_card(tmp_path):
    series = {
        'gpubus_pod_card_memory_bytes{pod_name="one", uuid="GPU-a"}': 1,
        'gpubus_pod_card_memory_bytes{pod_name="two", uuid="GPU-a"}': 1,
        'gpubus_pod_card_memory_bytes{pod_name="mig", uuid="GPU-m"}': 1,
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a", pod="one"}': 50,
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a", pod="two"}': 50,
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-idle"}': 0,
        'DCGM_FI_DEV_FB_USED{UUID="GPU-a", pod="one"}': 100,
        'DCGM_FI_DEV_FB_USED{UUID="GPU-a", pod="two"}': 100,
        'DCGM_FI_DEV_FB_USED{UUID="GPU-m", GPU_I_ID="1"}': 10,
        'DCGM_FI_DEV_FB_USED{UUID="GPU-m", GPU_I_ID="2"}': 20,
        'DCGM_FI_DEV_POWER_USAGE{UUID="GPU-m"}': 300,
    }
    expected = {
        "utilization_ratio": {"one": 0.5, "two": 0.5},
        "used_memory_bytes": {"one": 100 * 2**20, "two": 100 * 2**20, "mig": 30 * 2**20},
        "power_watts": {"mig": 300},
    }
    queries = {
        f"sum by (pod_name) (gpubus:pod_card:{name})": {
            f'{{pod_name="{pod}"}}': value for pod, value in by_pod.items()
        }
        for name, by_pod in expected.items()
    }
    check(tmp_path, case(series, queries))


def test_the_dashboards_queries_are_valid(tmp_path):
    queries = [re.sub(r"\$__\w+", "5m", one["expr"]) for one in monitoring.panel_queries()]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    promtool(tmp_path, "check", {"groups": [{"name": "panels", "rules": rules}]})
