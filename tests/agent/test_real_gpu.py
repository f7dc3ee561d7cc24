"""Reads this machine's own GPUs, and changes nothing on them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gpubus_node_agent.driver.base import DriverUnavailableError
from gpubus_node_agent.driver.nvml import NvmlBackend
from gpubus_node_agent.settings import HardwareSettings

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA driver")
def test_the_inventory_agrees_with_nvidia_smi():
    backend = NvmlBackend(Path("/"), HardwareSettings().mig_capabilities)
    try:
        driver_version = backend.open()
    except DriverUnavailableError as error:
        pytest.skip(str(error))
    cards = [backend.poll(backend.attach(index)) for index in range(backend.count())]
    query = [
        "nvidia-smi",
        "--query-gpu=uuid,name,pci.bus_id,driver_version",
        "--format=csv,noheader",
    ]
    listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout

    assert sorted(listed.splitlines()) == sorted(
        f"{c.gpu.uuid}, {c.gpu.model}, 0000{c.gpu.pci.upper()}.0, {driver_version}" for c in cards
    )
    for card in cards:
        assert card.no_events is None
        assert all(Path(path).exists() for path in card.device_nodes[card.gpu.uuid])
    backend.wait(0.1)  # An idle wait must not raise.
