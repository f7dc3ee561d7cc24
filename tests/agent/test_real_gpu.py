"""Reads this machine's own GPUs, and runs a small CUDA test. It resets and changes nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gpubus_node_agent.driver.base import DriverUnavailableError, ReadPersistence
from gpubus_node_agent.driver.nvml import NvmlBackend
from gpubus_node_agent.repair.holders import Processes
from gpubus_node_agent.repair.programs import run_self_test
from gpubus_node_agent.settings import HardwareSettings

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def opened():
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA driver")
    backend = NvmlBackend(Path("/"), HardwareSettings().mig_capabilities)
    try:
        driver_version = backend.open()
    except DriverUnavailableError as error:
        pytest.skip(str(error))
    cards = [backend.poll(backend.attach(index)) for index in range(backend.count())]
    return backend, driver_version, cards


def test_the_inventory_agrees_with_nvidia_smi(opened):
    backend, driver_version, cards = opened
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


def test_persistence_mode_agrees_with_nvidia_smi(opened):
    backend, _, cards = opened
    for uuid in (card.gpu.uuid for card in cards):
        query = ["nvidia-smi", "-i", uuid, "--query-gpu=persistence_mode", "--format=csv,noheader"]
        listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout
        assert backend.execute(uuid, ReadPersistence()) == (listed.strip() == "Enabled")


def test_a_process_that_has_nvml_open_is_named_as_a_holder(opened):
    if os.geteuid():
        pytest.skip("only root may list every process's files")
    holders = Processes(Path("/proc")).holders([opened[2][0].gpu.pci])
    assert os.getpid() in [holder.pid for holder in holders]


async def test_the_self_test_passes(opened):
    gpu = opened[2][0].gpu
    uuid = gpu.mig[0].uuid if gpu.mig else gpu.uuid
    assert (await run_self_test(uuid, Path("/"), 300, percent=5)).endswith(" MiB")


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA driver")
def test_mig_profiles_and_instances_agree_with_nvidia_smi():
    backend = NvmlBackend(Path("/"), HardwareSettings().mig_capabilities, mig_on_demand=True)
    backend.open()
    cards = [backend.poll(backend.attach(index)) for index in range(backend.count())]
    cards = [card for card in cards if card.mig_layout and card.mig_layout.profiles]
    if not cards:
        pytest.skip("no card is in MIG mode, or this user may not list its instances")
    for card in cards:
        query = ["nvidia-smi", "mig", "-i", card.gpu.uuid, "-lgipp"]
        listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout
        for profile in card.mig_layout.profiles:
            assert f"{{{','.join(map(str, profile.starts))}}}:{profile.size}" in listed
        assert {part.gi for part in card.gpu.mig} <= {one.gi for one in card.mig_layout.instances}
