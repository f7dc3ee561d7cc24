"""The self-test on a stand-in libcuda, and what is made of nvidia-smi's and dcgmi's answers.

NVS is NVIDIA/NVSentinel, DRA is kubernetes-sigs/dra-driver-nvidia-gpu, DCGM is NVIDIA/DCGM.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gpubus.base.errors import UserError
from gpubus_node_agent.driver.self_test import PTX
from gpubus_node_agent.repair import programs
from gpubus_node_agent.repair.holders import Processes
from gpubus_node_agent.repair.programs import Ended
from gpubus_node_agent.repair.steps import StepError
from gpubus_node_agent.repair.tools import reset_together
from tests.allocator.builders import card, inventories, node


@pytest.fixture
def self_test(machine, monkeypatch):
    monkeypatch.setattr(programs, "_RETRY_SECONDS", 0)
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)

    def run(trouble=None, root="/", seconds=60):
        if trouble:
            (machine.folder / "cuda").write_text(trouble)
        return programs.run_self_test("GPU-a", Path(root), seconds)

    return run


async def test_a_sound_card_passes_also_if_cuda_starts_only_the_second_time(self_test, machine):
    """Modal saw cuInit fail on one sound L4 in a thousand."""
    assert await self_test("flaky") == "7 MiB"
    assert machine.lines("cuda-runs") == ["GPU-a", "GPU-a"]


async def test_cuda_is_found_under_the_driver_root(self_test, machine, monkeypatch, tmp_path):
    shutil.copytree(machine.cuda_folder, tmp_path / "root/usr/lib64")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert await self_test(root=tmp_path / "root")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("stuck_bit", "1 words of memory read back wrong"),
        ("idle", "read back wrong"),
        ("bad_copy", "a copy from the card differs"),
        ("ecc", "CUDA_ERROR_ECC_UNCORRECTABLE"),
        ("crash", "status 139"),
        ("hang", "did not end in time"),
        ("no_device", "could not run: cuInit"),
    ],
)
async def test_anything_but_a_pass_fails(self_test, trouble, words):
    with pytest.raises(StepError, match=words) as raised:
        await self_test(trouble, seconds=0.5 if trouble == "hang" else 60)
    assert raised.value.result == "failed"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="CUDA's assembler is not on the PATH")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
def test_the_kernels_assemble(tmp_path, target):
    (tmp_path / "test.ptx").write_text(PTX)
    subprocess.run(["ptxas", "-arch", target, "test.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("status", "output", "result", "words"),
    [
        pytest.param(255, "GPU 0: In use by another client", "retry", "in use", id="NVS 1690"),
        pytest.param(255, "being used by one or more", "retry", "nvidia-drm", id="lisa 4716"),
        pytest.param(3, "", "failed", "does not support", id="DRA 883"),
        (255, "Resetting GPU is not supported.", "failed", "does not support"),
        pytest.param(255, "Unknown Error", "failed", "The reset failed", id="NVS 1240"),
        (15, "GPU is lost", "failed", "The reset failed"),
        (None, "", "failed", "did not end in time"),
        (4, "Insufficient Permissions", "stopped", "could not run"),
    ],
)
def test_what_a_refused_reset_means(status, output, result, words):
    with pytest.raises(StepError, match=words) as raised:
        programs.check_reset(Ended(status, output))
    assert raised.value.result == result


def test_nvidia_smi_is_looked_for_in_the_driver_root(tmp_path):
    """NVIDIA/k8s-test-infra 759"""
    with pytest.raises(UserError, match="--nvidia-smi"):
        programs.find_nvidia_smi(tmp_path, None)
    (tmp_path / "opt/x").mkdir(parents=True)
    (tmp_path / "opt/x/nvidia-smi").touch()
    (tmp_path / "bin").symlink_to("/opt/x")
    assert programs.find_nvidia_smi(tmp_path, None) == ["chroot", str(tmp_path), "/bin/nvidia-smi"]


def test_a_driver_without_cuda_is_refused_before_anything_is_drained(machine, tmp_path):
    shutil.copytree(machine.library_folder, tmp_path / "usr/lib64")
    with pytest.raises(UserError, match="lacks libcuda"):
        programs.require_cuda(tmp_path)
    shutil.copytree(machine.cuda_folder, tmp_path / "usr/lib")
    programs.require_cuda(tmp_path)


def diag(status, *results, **fields):
    tests = [{"name": "pcie", "results": [{"status": one, "entity_id": 0} for one in results]}]
    report = {"DCGM Diagnostic": {"test_categories": [{"tests": tests}], **fields}}
    return programs.why_diag_did_not_run(Ended(status, json.dumps(report)))


def test_only_a_diagnostic_that_ran_and_passed_counts():
    assert diag(0, "Pass", "Skip") is None
    assert diag(0, "Skip") == "it skipped every test"
    assert diag(0, "Pass", runtime_error="no engine") == "no engine"
    assert "status 205" in diag(205, "Pass")
    assert "refused" in programs.why_diag_did_not_run(Ended(255, "Connection refused"))
    with pytest.raises(StepError, match="pcie test failed"):
        diag(226, "Pass", "Fail")


def test_behind_nvswitches_cards_reset_alone_only_with_fabric_manager(machine):
    (gpus,) = (one.gpus for one in inventories(node("n", card(count=3, nvlink="switch"))))
    processes = Processes(machine.folder / "proc")

    def together():
        return len(reset_together(gpus[0], gpus, processes.has_unmanaged_switches()))

    assert together() == 1
    (machine.folder / "proc/driver/nvidia-nvswitch/devices/0000:c4:00.0").mkdir(parents=True)
    assert together() == 3
    machine.add_process(7, "nv-fabricmanager")
    assert together() == 1
