"""What the backend makes of the stand-in library's answers, without an agent around it."""

import asyncio
import platform
import shutil

import pytest

from gpubus_node_agent.driver.base import (
    BackendError,
    DriverUnavailableError,
    LinkEnd,
    ReadPersistence,
)
from gpubus_node_agent.driver.worker import Options
from gpubus_node_agent.driver.worker_client import start_worker
from tests.standins import nvml

LIBRARY = "libnvidia-ml.so.1"
OWN_FOLDER = f"usr/lib/{platform.machine()}-linux-gnu"


@pytest.fixture
def worker_on(machine, monkeypatch):
    def start(driver_root="/"):
        for name, value in machine.env.items():
            monkeypatch.setenv(name, value)
        if driver_root != "/":
            monkeypatch.delenv("LD_LIBRARY_PATH")
        options = Options(
            driver_root=str(driver_root),
            capabilities=str(machine.folder),
            ascend_chips=None,
            poll_seconds=60,
            hang_seconds=60,
        )
        return start_worker(options)

    return start


@pytest.fixture
def first_poll(worker_on):
    async def poll(driver_root="/"):
        async with worker_on(driver_root) as worker:
            await worker.receive()
            return (await worker.receive()).card

    return poll


def place(path, content=b"not for this processor"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


async def test_it_skips_libraries_that_do_not_load(machine, first_poll, tmp_path):
    machine.add_card("GPU-a")
    root = tmp_path / "host"
    place(root / "usr/lib/i386-linux-gnu" / LIBRARY)
    place(root / "usr/lib64" / LIBRARY)
    shutil.copytree(machine.library_folder, root / OWN_FOLDER)
    assert (await first_poll(root)).gpu.uuid == "GPU-a"


async def test_it_follows_debians_absolute_links_inside_the_root(machine, first_poll, tmp_path):
    machine.add_card("GPU-a")
    root = tmp_path / "host"
    shutil.copytree(machine.library_folder, root / "opt/current")
    links = {
        f"{OWN_FOLDER}/{LIBRARY}": "/etc/alternatives/nvml",
        "etc/alternatives/nvml": f"../../../../opt/driver/{LIBRARY}",
        "opt/driver": "/opt/current",
        "usr/lib64": "/usr/lib64",  # a loop
    }
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        (root / link).symlink_to(target)
    assert (await first_poll(root)).gpu.uuid == "GPU-a"


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="a driver is installed")
async def test_it_gives_the_loaders_error(first_poll, tmp_path):
    place(tmp_path / "host" / OWN_FOLDER / LIBRARY)
    with pytest.raises(DriverUnavailableError, match=f"does not load: .*{OWN_FOLDER}"):
        await first_poll(tmp_path / "host")


async def test_a_sleeping_nvlink_is_up(machine, first_poll):
    card = machine.add_card("GPU-a")
    card.link_to((0xC4, 7), (0xC4, 8), (0xC4, 9))
    card.links[1].state, card.links[2].state = nvml.LINK_ASLEEP, nvml.LINK_DOWN
    up = (await first_poll()).performance.nvlinks_up
    assert up == {0: LinkEnd("0000:c4:00", 7), 1: LinkEnd()}


async def test_a_command_is_answered_by_its_card_while_another_hangs(machine, worker_on):
    machine.add_card("GPU-on", persistence=1)
    machine.add_card("GPU-off")
    hung = machine.add_card("GPU-hung")

    async def receive(worker):
        while True:
            await worker.receive()

    async with worker_on() as worker:
        await worker.receive()
        receiving = asyncio.create_task(receive(worker))
        hung.hung = 1
        for gpu, seconds, error in (("GPU-hung", 0.1, "hang"), ("GPU-x", 60, "does not answer")):
            with pytest.raises(BackendError, match=error):
                await worker.run(gpu, ReadPersistence(), bool, seconds)
        assert await worker.run("GPU-on", ReadPersistence(), bool, 60) is True
        assert await worker.run("GPU-off", ReadPersistence(), bool, 60) is False
        receiving.cancel()
