"""Which signs make a card degraded, and the false alarms that must not."""

import msgspec
import pytest
from msgspec.structs import replace

from gpubus.protocol.agent import Reading
from gpubus_node_agent.driver.base import LinkEnd, Performance, PolledGpu
from gpubus_node_agent.hardware.degradation import SpeedHistory, Speeds
from tests.health.cards import card

POLL_SECONDS = 10
PEER = "0000:5e:00"
LINKS = {0: LinkEnd(PEER, 0), 1: LinkEnd(PEER, 1)}
ONE_LINK = {0: LINKS[0]}
SOUND = Performance(clock_limits=frozenset(), pcie_lanes=16, nvlinks_up=LINKS)


class Polls:
    """One card, polled by hand. It starts with one poll that shows `first`."""

    def __init__(self, **first):
        self.histories, self.now = {}, 0
        self.speeds = Speeds(self.histories, POLL_SECONDS)
        self.gpu, self.reading, self.mig_slots = card(), Reading(), set()
        self.poll(**first)

    def poll(self, times=1, every_seconds=POLL_SECONDS, limits=(), **signs):
        performance = replace(SOUND, **{"clock_limits": frozenset(limits)} | signs)
        polled = PolledGpu(
            gpu=self.gpu, reading=self.reading, device_nodes={}, performance=performance
        )
        for _ in range(times):
            self.now += every_seconds
            self.speeds.observe(polled, self.mig_slots, self.now)
        return self

    def minutes(self, minutes, **signs):
        return self.poll(minutes * 60 // POLL_SECONDS, **signs)

    def restart(self):
        stored = msgspec.json.encode(self.histories)
        self.histories = msgspec.json.decode(stored, type=dict[str, SpeedHistory])
        self.speeds = Speeds(self.histories, POLL_SECONDS)
        return self

    @property
    def cause(self):
        return "; ".join(self.speeds.causes("GPU-a"))


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"slowdown"}, "the hardware is slowing its clocks"),
        ({"slowdown", "thermal"}, "heat is slowing its clocks"),
    ],
)
def test_a_slowdown_counts_after_six_minutes_in_ten_and_ends_after_five_without(limits, cause):
    polls = Polls().minutes(3, limits=limits).minutes(4).minutes(2, limits=limits)
    assert polls.cause == ""
    assert polls.minutes(1, limits=limits).cause == cause
    assert polls.minutes(4).cause == cause
    assert polls.minutes(1).cause == ""


def test_the_slowdown_that_marks_a_change_of_clocks_is_no_sign():
    polls = Polls()
    for _ in range(500):
        assert polls.poll(limits={"slowdown"}).poll().cause == ""


def test_a_power_brake_counts_after_three_polls_running():
    brake = {"limits": {"power_brake", "slowdown"}}
    polls = Polls().poll(2, **brake).poll().poll(2, **brake)
    assert polls.cause == ""
    assert polls.poll(**brake).cause == "the power supply's brake is slowing its clocks"
    assert "brake" in polls.poll(5).cause and polls.poll().cause == ""


def test_the_polls_that_a_burst_of_xids_prompts_are_not_minutes():
    assert Polls().poll(100, every_seconds=0.05, limits={"power_brake"}).cause == ""


def test_a_narrowed_pcie_link_counts_under_load_until_it_is_wide_again():
    polls = Polls().poll(2, pcie_lanes=4)
    assert polls.cause == ""
    assert polls.poll(pcie_lanes=4).cause == "its PCIe link has narrowed from x16 to x4"
    assert "x4" in polls.minutes(60, pcie_lanes=4, saving_power=True).cause
    assert polls.poll().cause == ""


def test_an_idle_link_is_no_sign():
    assert Polls().minutes(60, pcie_lanes=1, saving_power=True).cause == ""


def test_a_narrow_slot_is_no_sign():
    assert Polls(pcie_lanes=8).minutes(60, pcie_lanes=8).cause == ""
    polls = Polls()
    polls.gpu = card(pci="0000:99:00")
    assert polls.minutes(60, pcie_lanes=8, nvlinks_up={}).cause == ""


def test_an_nvlink_that_was_up_counts_after_five_minutes_down():
    polls = Polls().minutes(4, nvlinks_up=ONE_LINK)
    assert polls.cause == ""
    assert polls.minutes(1, nvlinks_up=ONE_LINK).cause == "NVLink 1 was up and stays down"
    assert polls.speeds.gpus_behind(PEER, 1) == {"GPU-a"}
    assert polls.poll().cause == ""


def test_a_card_without_a_bridge_is_no_sign():
    assert Polls(nvlinks_up={}).minutes(60, nvlinks_up={}).cause == ""


def test_links_that_train_after_a_boot_are_no_sign():
    assert Polls(nvlinks_up={}).minutes(60, nvlinks_up={}).minutes(1).cause == ""
    assert Polls().restart().minutes(4, nvlinks_up={}).cause == ""


def test_links_that_mig_mode_switches_off_are_no_sign():
    own, peers = Polls(), Polls()
    own.gpu, peers.mig_slots = card(("MIG-1", 1, 0)), {PEER}
    assert [polls.minutes(60, nvlinks_up={}).cause for polls in (own, peers)] == ["", ""]


def test_links_outside_an_active_fabric_partition_are_no_sign():
    polls = Polls()
    polls.reading = Reading(fabric_registering=True)
    assert polls.minutes(60, nvlinks_up={}).cause == ""


def test_a_fabric_with_limited_capacity_counts():
    assert "limited capacity" in Polls().poll(3, fabric_limited=True).cause


def test_neither_a_restart_nor_a_silent_driver_ends_a_cause():
    polls = Polls().minutes(6, limits={"thermal"}, pcie_lanes=8, nvlinks_up=ONE_LINK)
    causes = polls.cause
    assert causes.count(";") == 2
    assert polls.restart().poll(pcie_lanes=8, nvlinks_up=ONE_LINK).cause == causes
    assert polls.minutes(60, clock_limits=None, pcie_lanes=None, nvlinks_up=None).cause == causes


def test_after_a_clear_the_links_count_as_they_are():
    polls = Polls().minutes(5, pcie_lanes=8, nvlinks_up=ONE_LINK)
    polls.speeds.forget("GPU-a")
    assert polls.minutes(60, pcie_lanes=8, nvlinks_up=ONE_LINK).cause == ""
