"""Helpers for tests that run services."""

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome
from tests.rig import free_port

FLEET = """
nodes:
  - name: n.1
    devices:
      - {uuid: GPU-a, model: NVIDIA L4, memory: 24576, replicas: 2}
      - {uuid: GPU-b, model: NVIDIA L4, memory: 24576, replicas: 2}
"""


class Service:
    """A service with its metrics port open."""

    def __init__(self, gpubus, name, *flags, env=None):
        self.port = free_port()
        if name == "node-agent":
            (fleet := gpubus.folder / "fleet.yaml").write_text(FLEET)
            flags += ("--fleet", fleet, "--delivery", "none", "--heartbeat-seconds", 0.2)
        self.process = gpubus.start(name, *flags, "--metrics-port", self.port, env=env)

    def get(self, path):
        try:
            url = f"http://127.0.0.1:{self.port}{path}"
            return urllib3.request("GET", url, retries=False, timeout=30)
        except urllib3.exceptions.HTTPError as error:
            raise AssertionError(f"{path}: {error}") from error

    def ready(self):
        return self.get("/readyz").status == 200

    def metric(self, name, **labels):
        """The sum of the matching series, or None if there is none."""
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples]
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(found) if found else None


async def command(bus, kind, gpu="GPU-a", **fields):
    order = Command(kind=kind, gpu=gpu, **fields)
    return await bus.ask(subjects.COMMANDS("n.1"), order, Outcome, "the agent")
