"""`gpubus top`, with real agents on a real bus."""

import asyncio
import json
import os
import sys

import nats as nats_client

from tests.rig import wait_until
from tests.standins.nvml import UNKNOWN_ERROR, NvmlMachine
from tests.standins.nvml_processes import COMPUTE, GRAPHICS, MPS_CLIENT, OnGpu, set_processes

ME, PARENT = os.getpid(), os.getppid()
NO_SUCH_PID = 2**22 + 1


def test_what_the_driver_tells_and_does_not(nats, gpubus, tmp_path):
    machine = NvmlMachine(tmp_path / "machine")
    for name in ("plain", "mps", "failing", "garbled"):
        machine.add_card(name)
    machine.add_card("split").partition(("MIG-1", 1, 0), ("MIG-2", 2, 0))
    set_processes(machine, "plain", OnGpu(ME, 900, 30, COMPUTE | GRAPHICS), OnGpu(PARENT, 800))
    set_processes(machine, "mps", OnGpu(ME, 700, 0, MPS_CLIENT), OnGpu(PARENT, 30, 50))
    set_processes(machine, "split", OnGpu(ME, 600, gi=2, ci=0))
    set_processes(machine, "garbled", OnGpu(ME, None, 4000), OnGpu(NO_SUCH_PID, 5))
    set_processes(machine, "failing", OnGpu(ME, 1), error=UNKNOWN_ERROR)
    gpubus.start("health")
    flags = "--node=n", "--delivery=none", "--usage-seconds=0.1"
    agent = gpubus.start("node-agent", *flags, env=machine.env)
    agent.wait_for_output('"ready"')
    agent.wait_for_output("not in the agent's /proc")

    def complete():
        (report,) = gpubus.json("top")["nodes"]
        assert len(report["unassigned"]) == 6
        return report

    report = wait_until(complete)
    found = [(p["card"], p.get("used_mib"), p.get("used_cores")) for p in report["unassigned"]]
    assert found == [
        ("plain", 900, 30),
        ("plain", 800, 0),
        ("mps", 700, None),
        ("MIG-2", 600, None),
        ("mps", 30, None),
        ("garbled", None, None),
    ]
    gpus = {gpu.pop("uuid"): gpu for gpu in report["gpus"]}
    assert gpus["plain"] == {"used_mib": 1700, "used_cores": 30}
    assert (gpus["split"], gpus["failing"]) == ({"used_mib": 600}, {})
    shown = gpubus.run("top")
    assert "Processes that belong to no assignment: 6" in shown.stdout
    assert "On n: NVML failed listing processes" in shown.stderr
    wait_until(lambda: {d["state"] for d in gpubus.json("status")["devices"]} == {"healthy"})

    agent.kill()
    assert "Left out, since no agent answered: n" in gpubus.run("top").stderr


def test_an_agent_that_sees_only_its_own_pod_knows_it(make_namespaces):
    with make_namespaces("pod") as pod:
        script = "import gpubus_node_agent.usage.processes as p; print(p.sees_only_own_pod())"
        in_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        command = sys.executable, "-c", script
        assert pod.run(*command, env=in_pod) == "True\n"
        assert pod.run("unshare", "--mount", *command, env=in_pod) == "False\n"  # as with hostPID


def test_simulated_load_is_labelled_and_never_stored(nats, gpubus, tmp_path):
    cards = [{"model": "NVIDIA L4", "memory": 24000}]
    fleet = tmp_path / "fleet.json"
    fleet.write_text(json.dumps({"nodes": [{"name": name, "devices": cards} for name in "ab"]}))
    gpubus.start("health")
    gpubus.start("allocator")
    gpubus.start("node-agent", "--fleet", fleet)
    limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 12000}
    spec = {"containers": [{"name": "app", "resources": {"limits": limits}}]}
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": n, "namespace": ns}, "spec": spec}
        for ns, n in (("web", "one"), ("web", "two"), ("batch", "three"))
    ]
    (manifests := tmp_path / "pods.yaml").write_text("\n---\n".join(map(json.dumps, pods)))
    wait_until(lambda: not gpubus.run("submit", manifests, check=False).returncode)
    wait_until(lambda: len(gpubus.json("top")["rows"]) == 3)

    rows = gpubus.json("top", "--by=namespace", "--sort=booked")["rows"]
    booked = [(row["name"], row["pods"], row["booked_gpus"], row["simulated"]) for row in rows]
    assert booked == [("web", 2, 1, True), ("batch", 1, 0.5, True)]
    assert all(0 < row["used_mib"] < row["booked_mib"] for row in rows)
    assert rows[0]["used_gpus"] > 0
    shown = gpubus.run("top", "-n", "web", "--rows=1")
    assert shown.stdout.splitlines()[1].endswith("simulated")
    assert "and 1 more" in shown.stdout
    assert "The load on 2 nodes is simulated." in shown.stderr
    assert [one["node"] for one in gpubus.json("top", "--node=b")["nodes"]] == ["b"]
    assert "no agent has reported a node c" in gpubus.run("top", "--node=c", check=False).stderr

    async def stored_subjects():
        async with await nats_client.connect(nats.url) as client:
            streams = client.jetstream()
            names = [stream.config.name for stream in await streams.streams_info()]
            states = [(await streams.stream_info(name, ">")).state for name in names]
            return [subject for state in states for subject in state.subjects or ()]

    stored = asyncio.run(stored_subjects())
    assert "gpubus.inventory.a" in stored
    assert not [subject for subject in stored if "usage" in subject]
