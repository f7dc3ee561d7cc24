"""The DCMI backend against a stand-in library, and Ascend chips in containers."""

import time

import pytest

from gpubus_node_agent.driver.base import BackendError, CardLostError, DriverUnavailableError
from gpubus_node_agent.driver.dcmi import DcmiBackend
from gpubus_node_agent.driver.dcmi_vnpus import ANNOUNCEMENT_SECONDS, UNUSED_SECONDS, announce
from tests.delivery.pods import assigned, simple
from tests.rig import wait_until
from tests.standins.dcmi import VNPU_UNUSED, VNPU_USED, DcmiMachine

SMALL = "vir05_1c_16g"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = DcmiMachine(tmp_path / "ascend")
    monkeypatch.setenv("DCMI_STANDIN", machine.env["DCMI_STANDIN"])
    (tmp_path / "usr/local").mkdir(parents=True)
    (tmp_path / "usr/local/dcmi").symlink_to(machine.library_folder)
    return machine


@pytest.fixture
def backend(machine, tmp_path):
    backend = DcmiBackend(tmp_path, None)
    assert backend.open() == "24.1.0"
    return backend


def survey(backend):
    uuids = [backend.attach(index) for index in range(backend.count())]
    return [backend.poll(uuid) for uuid in uuids]


def test_chips_are_known_by_die_id_and_grouped_in_rings(machine, backend):
    chips = [machine.add_chip() for _ in range(6)]

    cards = survey(backend)

    first = cards[0].gpu
    assert first.uuid == "A5C3D264-00000000-0000001B-D8D28485-104301E3"
    assert (first.model, first.memory_mib, first.pci) == ("Ascend910B3", 65536, "0000:81:00")
    assert [device.id for device in first.devices] == [f"{first.uuid}::{n}" for n in range(4)]
    assert first.peers == tuple(chip.uuid for chip in chips[1:4])
    assert cards[5].gpu.peers == (chips[4].uuid,)


def test_the_two_chips_of_a_910c_module_are_a_pair(machine, backend):
    for position in range(4):
        machine.add_chip("Ascend910", card=position // 2, device=position % 2)

    a, b, c, d = (card.gpu.pair for card in survey(backend))

    assert a == b != c == d


def test_an_unknown_chip_is_named(machine, backend):
    machine.add_chip("990X")
    with pytest.raises(BackendError, match=r"990X is unknown.*--ascend-chips"):
        survey(backend)


def test_without_the_kernel_driver_it_says_so(machine, tmp_path, monkeypatch):
    monkeypatch.delenv("DCMI_STANDIN")
    with pytest.raises(DriverUnavailableError, match="dcmi_init returned -8005"):
        DcmiBackend(tmp_path, None).open()


@pytest.mark.parametrize("fault", [{"dropped": 1}, {"health": 0xFFFFFFFF}])
def test_a_lost_chip_does_not_hide_the_others(machine, backend, fault):
    lost, other = machine.add_chip(), machine.add_chip()
    survey(backend)
    for field, value in fault.items():
        setattr(lost, field, value)

    with pytest.raises(CardLostError):
        backend.poll(lost.uuid)
    assert backend.attach(backend.count() - 1) == other.uuid


@pytest.mark.parametrize(("level", "action"), [(1, "ignore"), (2, "reset_gpu"), (3, "reset_gpu")])
def test_only_a_minor_alarm_asks_for_nothing(machine, backend, level, action):
    machine.add_chip(health=level)
    assert survey(backend)[0].reading.alarm.action == action


class Vnpus:
    """One chip, and a clock that only the test moves."""

    def __init__(self, machine, folder):
        self.chip, self.folder, self.now = machine.add_chip(), folder, time.time()
        self.start_worker()

    def start_worker(self):
        self.backend = DcmiBackend(self.folder, None, self.folder / "vnpus")
        self.backend.open()
        survey(self.backend)

    def announce(self, template=SMALL):
        announce(self.folder / "vnpus", self.chip.uuid, template)

    def after(self, seconds):
        """Those that exist after one poll now and another that much later."""
        for step in (0, seconds):
            self.now += step
            self.backend.destroy_left_over_vnpus(self.chip.uuid, self.now)
        return [position for position, state in enumerate(self.chip.vnpus) if state]


@pytest.fixture
def vnpus(machine, tmp_path):
    return Vnpus(machine, tmp_path)


def test_only_our_vnpus_are_destroyed_and_only_once_they_stay_unused(vnpus):
    earlier = vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    vnpus.after(0)
    vnpus.announce()
    ours = vnpus.chip.make_vnpu(SMALL, VNPU_USED)
    other_size = vnpus.chip.make_vnpu("vir10_3c_32g", VNPU_UNUSED)
    vnpus.after(0)
    later = vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    assert len(vnpus.after(10 * UNUSED_SECONDS)) == 4

    vnpus.chip.vnpus[ours] = VNPU_UNUSED
    assert len(vnpus.after(UNUSED_SECONDS - 1)) == 4
    assert vnpus.after(1) == [earlier, other_size, later]
    assert vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED) == ours
    assert len(vnpus.after(UNUSED_SECONDS)) == 4


def test_whose_a_vnpu_is_outlives_the_worker(vnpus):
    theirs = vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    vnpus.after(0)
    vnpus.announce()
    vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    vnpus.start_worker()
    vnpus.start_worker()
    assert vnpus.after(2 * UNUSED_SECONDS) == [theirs]


def test_an_announcement_that_came_to_nothing_expires(vnpus):
    vnpus.announce()
    vnpus.after(2 * ANNOUNCEMENT_SECONDS)
    theirs = vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    assert vnpus.after(UNUSED_SECONDS) == [theirs]


@pytest.mark.parametrize(("state", "left"), [(VNPU_USED, [0]), (VNPU_UNUSED, [0, 1])])
def test_of_two_new_vnpus_only_one_in_use_can_be_told_to_be_ours(vnpus, state, left):
    vnpus.announce()
    vnpus.chip.make_vnpu(SMALL, VNPU_UNUSED)
    ours = vnpus.chip.make_vnpu(SMALL, state)
    vnpus.after(0)
    vnpus.chip.vnpus[ours] = VNPU_UNUSED
    assert vnpus.after(UNUSED_SECONDS) == left


def test_containers_get_their_chips_and_a_fault_reaches_every_slot(site, machine):
    faulty, sliced, whole = (machine.add_chip(physical_id=number) for number in (2, 5, 6))
    site.start(env=machine.env)
    site.await_state(faulty.uuid, "healthy")

    faulty.error_code, faulty.health = 0x80E01801, 3
    site.await_state(faulty.uuid, "unhealthy")
    slots = [d for d in site.gpubus.json("status")["devices"] if d["state"] == "unhealthy"]
    assert [slot["device"] for slot in slots] == [f"{faulty.uuid}::{n}" for n in range(4)]
    assert "0x80E01801" in slots[0]["message"]

    chip = {"huawei.com/Ascend910B3": 1}
    on_whole = {"hami.io/use-Ascend910B3-uuid": whole.uuid}
    large = site.seen(site.create(simple("large", chip, annotations=on_whole)))
    small = site.create(simple("small", chip | {"huawei.com/Ascend910B3-memory": 10000}))

    assert (large.env["ASCEND_VISIBLE_DEVICES"], large.nodes) == ("6", {"/dev/davinci6"})
    assert "ASCEND_VNPU_SPECS" not in large.env
    seen = site.seen(small)
    assert assigned(site.current(small))["app"][0]["gpu"] == sliced.uuid
    assert (seen.env["ASCEND_VISIBLE_DEVICES"], seen.nodes) == ("5", set())
    assert seen.env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"

    # Huawei's runtime would have made the vNPU. The container has left it behind.
    sliced.make_vnpu(SMALL, VNPU_UNUSED)
    folder = site.node.path("/run/cdi/gpubus/vnpus")
    wait_until(lambda: '"ours":true' in (folder / f"{sliced.uuid}.json").read_text())

    whole.error_code, whole.health = 0x80E18402, 1

    def verdicts():
        devices = site.gpubus.json("status")["devices"]
        return {(d["state"], d["reason"]) for d in devices if d["gpu"] == whole.uuid}

    wait_until(lambda: verdicts() == {("healthy", "degraded")})
