"""Who is paused or may exceed a limit, and the file through which HAMi-core is told."""

import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gpubus_node_agent.delivery.cdi.limits import USAGE_FILE
from gpubus_node_agent.usage.contention import Contender, decide
from gpubus_node_agent.usage.steering import SteeredContainer
from tests.rig import Process, wait_until
from tests.standins.hami_core import MAGIC, create_usage_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

HIGH, LOW = 0, 1
FUZZ_SECONDS = float(os.environ.get("FUZZ_SECONDS", "1"))


def on(cards, priority=LOW, busy=True, steerable=True, booked_cores=True):
    fields = {"priority": priority, "busy": busy, "steerable": steerable}
    return fields | {"cards": frozenset(cards), "booked_cores": booked_cores}


def told(*contenders, unknown="", pause=True, lift=True):
    listed = [Contender(key=str(n), **fields) for n, fields in enumerate(contenders)]
    return " ".join(decide(listed, set(unknown), pause=pause, lift=lift).values())


def test_a_limit_holds_only_while_somebody_else_computes():
    assert told(on("A")) == "unlimited"
    assert told(on("A"), on("B")) == "unlimited unlimited"
    assert told(on("A"), on("A")) == "limited limited"
    assert told(on("A"), on("A", busy=False)) == "unlimited limited"
    assert told(on("AB"), on("B")) == "limited limited"
    assert told(on("A"), on("A", priority=None, steerable=False)) == "limited"
    assert told(on("A"), lift=False) == "limited"


def test_a_high_priority_pauses_the_low_only_while_it_computes():
    assert told(on("A", HIGH), on("A"), on("B")) == "unlimited paused unlimited"
    assert told(on("A", HIGH, busy=False), on("A")) == "unlimited unlimited"
    assert told(on("A", HIGH), on("A", HIGH), on("A")) == "limited limited paused"
    assert told(on("A", HIGH), on("A", steerable=False)) == "limited"
    assert told(on("A", HIGH), on("A"), pause=False) == "limited limited"


def test_in_doubt_limits_hold_and_nobody_is_paused():
    assert told(on("A", HIGH, busy=None), on("A", busy=None)) == "unlimited limited"
    assert told(on("AB"), unknown="B") == "limited"


@pytest.fixture
def root():
    """A container's root, on a tmpfs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path_in(folder).parent.mkdir(parents=True)
        yield folder


def path_in(root):
    return Path(root, *USAGE_FILE.parts[1:])


@pytest.fixture
def container():
    made = SteeredContainer("team/p", "app")
    yield made
    made.close()


def looked(container, root):
    """Whether it can be steered."""

    def settled():
        container.look(root)
        return container.controls or container.problem

    wait_until(settled)
    return bool(container.controls)


def tell(container, root, throttle, lease_seconds=600):
    assert looked(container, root), container.problem
    assert container.apply(throttle, lease_seconds) == throttle


@pytest.mark.parametrize(("minor", "shifted"), [(1, False), (1, True), (2, False)])
def test_each_known_layout_is_steered_and_left_as_it_was(root, container, minor, shifted):
    region = create_usage_file(path_in(root), minor, second_semaphore_first=shifted)
    before = bytes(region)
    tell(container, root, "unlimited")
    assert (region.utilization_switch, region.recent_kernel, container.launched) == (0, 2, False)
    region.last_kernel_time += 1
    tell(container, root, "paused")
    assert (region.utilization_switch, region.recent_kernel, container.launched) == (1, -1, True)
    region.recent_kernel = 2  # The library was just past its check.
    tell(container, root, "paused")
    assert region.recent_kernel == -1
    tell(container, root, "unlimited")
    assert (region.utilization_switch, region.recent_kernel) == (0, 0)
    container.close()
    region.recent_kernel, region.last_kernel_time = 2, 0
    assert bytes(region) == before


@pytest.mark.parametrize(("minor", "shifted"), [(3, False), (2, True)])
def test_an_unknown_layout_is_left_alone(root, container, minor, shifted):
    region = create_usage_file(path_in(root), minor, second_semaphore_first=shifted)
    region.utilization_switch, region.recent_kernel = 0, -1
    before = bytes(region)
    assert not looked(container, root)
    assert f"its layout is not known (version 1.{minor}," in container.problem
    container.close()
    assert bytes(region) == before


@pytest.mark.parametrize("trick", ["link", "linked folder", "pipe", "folder"])
def test_only_a_plain_file_of_the_container_is_opened(root, container, trick):
    path, elsewhere = path_in(root), Path(root, "elsewhere")
    elsewhere.mkdir()
    create_usage_file(elsewhere / path.name)
    if trick == "link":
        path.symlink_to(elsewhere / path.name)
    elif trick == "linked folder":
        path.parent.rmdir()
        path.parent.symlink_to(elsewhere)
    else:
        (os.mkfifo if trick == "pipe" else os.mkdir)(path)
    assert not looked(container, root)


def test_a_file_that_is_cut_or_replaced_under_a_pause(root, container):
    create_usage_file(path_in(root))
    tell(container, root, "paused")
    os.truncate(path_in(root), 100)
    container.look(root)
    assert "100 bytes" in container.problem
    path_in(root).unlink()
    region = create_usage_file(path_in(root))
    wait_until(lambda: looked(container, root))
    tell(container, root, "paused")
    assert region.recent_kernel == -1


def test_no_contents_make_it_fail_or_write_beside_the_two_controls(root):
    rng, path = random.Random(0), path_in(root)
    controls_by_size = {2_008_953: 2_008_900, 2_008_985: 2_008_932}
    deadline, outcomes = time.monotonic() + FUZZ_SECONDS, set()
    while time.monotonic() < deadline or len(outcomes) < 2:
        size = rng.choice([*controls_by_size, *controls_by_size, 0, 7, rng.randrange(2_100_000)])
        fields = [rng.choice([good] * 6 + [0, 1, rng.getrandbits(32)]) for good in (MAGIC, 1, 2)]
        noise = rng.randbytes(251) * (size // 251 + 1)
        written = (struct.pack("=III", *fields) + noise)[:size]
        path.write_bytes(written)
        container = SteeredContainer("team/p", "app")
        container.look(root)
        outcomes.add(steerable := bool(container.controls))
        if steerable:
            assert container.apply(rng.choice(["limited", "unlimited", "paused"]), 600)
        container.close()
        after = bytearray(path.read_bytes())
        if fields[:2] == [MAGIC, 1] and fields[2] in (1, 2) and size in controls_by_size:
            controls = slice(controls_by_size[size], controls_by_size[size] + 8)
            after[controls] = written[controls]
        assert after == written
        path.unlink()


def test_a_pause_that_is_not_renewed_ends(root, container):
    region = create_usage_file(path_in(root))
    tell(container, root, "paused", lease_seconds=1)
    wait_until(lambda: region.recent_kernel == 0)
    tell(container, root, "paused")
    assert region.recent_kernel == -1


PAUSE_AND_STAY = """
import sys, time
from gpubus_node_agent.usage.steering import SteeredContainer
container = SteeredContainer("team/p", "app")
while not container.controls:
    container.look(sys.argv[1])
print(container.apply("paused", 600), flush=True)
time.sleep(600)
"""


def pausing(root, folder):
    command = [sys.executable, "-c", PAUSE_AND_STAY, root]
    return Process(command, folder / "pausing.log", ready=lambda one: "paused" in one.output)


def test_the_kernel_ends_the_pause_of_an_agent_that_is_killed(root, tmp_path):
    region = create_usage_file(path_in(root))
    with pausing(root, tmp_path) as agent:
        assert region.recent_kernel == -1
        agent.kill()
    assert region.recent_kernel == 0


ASK_THE_LIBRARY = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.ensure_initialized()
for _ in sys.stdin:
    library.pre_launch_kernel()
    print(library.get_utilization_switch(), library.get_recent_kernel(), flush=True)
"""


@pytest.mark.skipif(
    "HAMI_CORE_LIBRARY" not in os.environ,
    reason="set HAMI_CORE_LIBRARY to a debug build of libvgpu.so, which exports its functions",
)
def test_the_real_library_reads_what_is_written(root, container, tmp_path):
    command = [sys.executable, "-c", ASK_THE_LIBRARY, os.environ["HAMI_CORE_LIBRARY"]]
    env = os.environ | {"CUDA_DEVICE_MEMORY_SHARED_CACHE": str(path_in(root))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as tenant:

        def heard():
            print(file=tenant.stdin, flush=True)
            return tenant.stdout.readline().strip()

        assert heard() == "1 2"
        for throttle, expected in (("unlimited", "0 2"), ("paused", "1 -1"), ("limited", "1 0")):
            tell(container, root, throttle)
            assert heard() == expected
        wait_until(lambda: heard() and looked(container, root) and container.launched)
        with pausing(root, tmp_path) as agent:
            assert heard() == "1 -1"
            agent.kill()
        assert heard() == "1 0"
