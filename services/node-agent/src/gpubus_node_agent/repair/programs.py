"""The programs that a repair runs on a real node: nvidia-smi, the self-test and dcgmi."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from gpubus.base.errors import UserError
from gpubus_node_agent.driver import self_test
from gpubus_node_agent.driver.nvml_library import LIBRARY, copies_under, resolve
from gpubus_node_agent.repair.settings import RepairSettings
from gpubus_node_agent.repair.steps import StepError

# The last is that of Google's Container-Optimized OS.
_SMI_FOLDERS = ("usr/bin", "bin", "usr/local/bin", "opt/bin", "home/kubernetes/bin/nvidia/bin")
_SMI_UNSUPPORTED = 3
# A bad argument, no permission, no library, and chroot's own. None says anything of the card.
_SMI_NOT_RUN = (2, 4, 12, 13, 125, 126, 127)
NOT_FOUND = 127  # as a shell says it

_SELF_TEST_TRIES = 3  # cuInit sometimes fails on a sound card.
_SELF_TEST_PERCENT = 90
_DIAG_SECONDS = {1: 300, 2: 900, 3: 3600, 4: 3 * 3600}  # by level: several times what it takes
_RETRY_SECONDS = 1.0
_KILL_SECONDS = 1.0


class Ended(NamedTuple):
    status: int | None  # None if it was killed at its time limit
    output: str

    def __str__(self) -> str:
        how = "it did not end in time" if self.status is None else f"status {self.status}"
        return f"{self.output.strip()[-300:]} ({how})".strip()


async def run(command: Sequence[object], seconds: float, env: Mapping[str, str] = {}) -> Ended:
    """Waits only briefly for a process that it kills: one stuck in the driver never ends."""
    try:
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | dict(env),
            start_new_session=True,
        )
    except OSError as error:
        return Ended(NOT_FOUND, f"{command[0]}: {error.strerror}")
    try:
        output, _ = await asyncio.wait_for(process.communicate(), seconds)
    except TimeoutError:
        return Ended(None, "")
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), _KILL_SECONDS)
    return Ended(process.returncode, output.decode(errors="replace"))


def find_nvidia_smi(driver_root: Path, given: Path | None) -> list[str]:
    """Under another root it runs by chroot, to find its libraries and persistenced's socket."""
    if given or driver_root == Path("/"):
        if found := shutil.which(given or "nvidia-smi"):
            return [found]
    else:
        for program in (f"/{folder}/nvidia-smi" for folder in _SMI_FOLDERS):
            if (path := resolve(driver_root, program)) and path.is_file():
                return ["chroot", str(driver_root), program]
    what = given or f"nvidia-smi under {driver_root}"
    raise UserError(f"the agent cannot find {what}, which resets cards; see --nvidia-smi")


def require_cuda(driver_root: Path) -> None:
    """Without it a sound card would be reset, and then fail for want of a test."""
    if copies_under(driver_root, LIBRARY) and not copies_under(driver_root, self_test.CUDA_LIBRARY):
        raise UserError(f"{driver_root} lacks {self_test.CUDA_LIBRARY}, which the self-test needs")


def check_reset(ended: Ended) -> None:
    """A busy card has no status of its own, so only the words tell."""
    if ended.status == 0:
        return
    if any(words in ended.output.lower() for words in ("in use", "being used")):
        raise StepError(
            "retry",
            "The driver says that the GPU is in use, though no process has it open. A kernel "
            f"module such as nvidia-drm or nvidia-uvm may hold it. nvidia-smi: {ended}",
        )
    if ended.status in _SMI_NOT_RUN:
        raise StepError("stopped", f"nvidia-smi could not run: {ended}")
    if ended.status == _SMI_UNSUPPORTED or "not supported" in ended.output.lower():
        raise StepError("failed", f"This node does not support a GPU reset: {ended}")
    raise StepError("failed", f"The reset failed: {ended}")


async def run_self_test(
    uuid: str, driver_root: Path, seconds: float, percent: int = _SELF_TEST_PERCENT
) -> str:
    """`uuid` is a card's or a MIG instance's. Returns how much memory was tested."""
    command = (sys.executable, "-P", "-m", self_test.__name__, driver_root, percent)
    env = {
        "CUDA_VISIBLE_DEVICES": uuid,
        "CUDA_CACHE_DISABLE": "1",
        "CUDA_MPS_PIPE_DIRECTORY": os.devnull,  # An MPS server would keep the card open afterwards.
    }
    for tries in range(_SELF_TEST_TRIES):
        await asyncio.sleep(tries * _RETRY_SECONDS)
        ended = await run(command, seconds, env)
        if ended.status == self_test.PASSED:
            return ended.output.strip().rpartition("\n")[2]
        if ended.status != self_test.NOT_STARTED:
            raise StepError("failed", f"The CUDA self-test of {uuid} failed: {ended}")
    raise StepError("failed", f"The CUDA self-test of {uuid} could not run: {ended}")


class _Warning(Struct):
    warning: str = ""


class _Result(Struct):
    status: str = ""
    warnings: tuple[_Warning, ...] = ()


class _Test(Struct):
    name: str = ""
    results: tuple[_Result, ...] = ()
    test_summary: _Result = field(default_factory=_Result)


class _Category(Struct):
    tests: tuple[_Test, ...] = ()


class _Diagnostic(Struct):
    test_categories: tuple[_Category, ...] = ()
    runtime_error: str = ""


class _DiagReport(Struct):
    diagnostic: _Diagnostic = field(name="DCGM Diagnostic")


def why_diag_did_not_run(ended: Ended) -> str | None:
    """None for a pass. Raises `StepError` if a test failed."""
    try:
        diagnostic = msgspec.json.decode(ended.output, type=_DiagReport).diagnostic
    except msgspec.DecodeError:
        return str(ended)
    tests = [test for category in diagnostic.test_categories for test in category.tests]
    results = [(test.name, one) for test in tests for one in (*test.results, test.test_summary)]
    for name, result in results:
        if result.status == "Fail":
            warnings = " ".join(one.warning for one in result.warnings)
            raise StepError("failed", f"DCGM's {name} test failed. {warnings}")
    if diagnostic.runtime_error or ended.status != 0:
        return diagnostic.runtime_error or str(ended)
    return None if any(one.status == "Pass" for _, one in results) else "it skipped every test"


async def run_diag(gpus: Sequence[str], settings: RepairSettings) -> None:
    """Keeps trying for a while, since DCGM is stopped for the reset and takes time to return."""
    level, loop = settings.dcgm_diag_level, asyncio.get_running_loop()
    command = (settings.dcgmi, "diag", "--host", settings.dcgm_host, "--run", level, "--json")
    deadline = loop.time() + settings.repair_step_seconds
    while why := why_diag_did_not_run(
        await run((*command, "--entity-id", ",".join(gpus)), _DIAG_SECONDS[level])
    ):
        if loop.time() > deadline:
            raise StepError("failed", f"dcgmi diag could not run: {why}")
        await asyncio.sleep(_RETRY_SECONDS)
