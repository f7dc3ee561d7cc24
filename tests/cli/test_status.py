import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import click
import pytest
from msgspec.structs import replace

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.model.devices import Gpu, LogicalDevice
from gpubus.protocol import subjects
from gpubus.protocol.allocator import BookedCard
from gpubus.protocol.health import DeviceGroup, NodeHealth, StoredConfirmation
from gpubus.protocol.inventory import Delivery, Inventory
from gpubus_cli.commands.plan import all_healthy
from gpubus_cli.output.allocator_state import AllocatorState, NodeBookings
from gpubus_cli.output.card_status import node_status
from gpubus_cli.output.fleet_report import Fleet, print_fleet
from tests.allocator.builders import card, inventories, node, pod
from tests.cli.services import Services, in_terminal


def widest(text):
    return max(map(len, click.unstyle(text).splitlines()))


@pytest.mark.slow
def test_a_small_fleet_with_its_filters(nats, gpubus):
    assert "No agent has reported" in gpubus.run("status").stdout
    h200 = card(model="NVIDIA H200", memory=143771)
    services = Services(gpubus, node("alpha", h200), node("zulu", card("GPU-a"), card("GPU-b")))
    long_name = "a-deployment-with-a-long-name-7d9f8b6c5d"
    on_b = {"nvidia.com/use-gpuuuid": "GPU-b"}
    services.submit(
        pod("whole", gpu=1, annotations={"nvidia.com/use-gputype": "H200"}),
        *(pod(f"{long_name}-{n}", mib=4096, cores=20, annotations=on_b) for n in range(2)),
        pod("guest", mib=4096, namespace="team", annotations=on_b),
        pod("huge", gpu=8),
    )
    services.inject("zulu", "GPU-b", 48)

    shown = in_terminal(gpubus, "status")
    assert widest(shown) == 80
    assert "\x1b[31munhealthy" in shown
    plain = in_terminal(gpubus, "status", env={"NO_COLOR": "1"})
    assert plain.partition("WAITING POD")[0] == click.unstyle(shown).partition("WAITING POD")[0]
    assert "\x1b" not in plain
    lines = [" ".join(line.split()) for line in gpubus.run("status").stdout.splitlines()]
    assert lines[1:3] == [
        "zulu L4, simulated",
        "GPU-b unhealthy ███░░ 12/23 ██░░░ 40%",
    ]
    assert lines[3].startswith("Xid 48") and lines[4].endswith("team/guest")
    assert "default 3 1 148 140% -" in lines and "team 1 0 4 0% -" in lines
    assert any(line.startswith("default/huge") and "needs 8 whole cards" in line for line in lines)
    assert lines[-3:] == [
        "3 cards on 2 nodes: 1 unhealthy, 2 healthy.",
        "152 of 187 GiB booked. Free: 23 GiB, with 1 whole card.",
        "1 pod waiting; `gpubus explain` says why.",
    ]

    def devices(*flags):
        return gpubus.json("status", *flags)["devices"]

    assert {one["node"] for one in devices("--node", "alpha")} == {"alpha"}
    assert [one["pods"] for one in devices("--node", "alpha")][:2] == [["default/whole"], []]
    assert [one["device"] for one in devices("-n", "team")] == ["GPU-b::2"]
    assert [one["gpu"] for one in devices("--state", "unhealthy")] == ["GPU-b"] * 10
    assert gpubus.run("status", "--state", "unknown").stdout == "No card matches.\n"
    shown = gpubus.json("status")
    assert [(c["card"], c["booked_mib"], c["booked_cores"], c["free_mib"]) for c in shown["cards"]][
        1:
    ] == [
        ("GPU-a", 0, 0, 24000),
        ("GPU-b", 12288, 40, 0),
    ]
    assert [(m["model"], m["free_cards"]) for m in shown["models"]] == [("H200", 0), ("L4", 1)]
    assert [one["name"] for one in shown["waiting"]] == ["huge"]
    of_team = gpubus.json("status", "-n", "team")
    assert [n["booked_mib"] for n in of_team["namespaces"]] == [4096] and of_team["waiting"] == []
    assert "did you mean alpha?" in gpubus.run("status", "--node", "alpah", check=False).stderr

    services.allocator.kill()
    without = gpubus.run("status")
    assert "Pods are not shown" in without.stderr and "GPU-b" in without.stdout
    assert "?/23" in without.stdout and "Free" not in without.stdout
    shown = gpubus.json("status")
    assert {c["booked_mib"] for c in shown["cards"]} == {None} == {shown["waiting"]}


@pytest.mark.slow
def test_a_thousand_nodes_fit_one_screen(large_fleet):
    gpubus = large_fleet.gpubus
    shown = in_terminal(gpubus, "status", env={"NO_COLOR": "1"})
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert widest(shown) <= 80 and len(lines) <= 50
    assert lines[1].startswith("l4-880")
    assert "... and 2 more cards with a problem." in lines
    assert "H100 800 800 700 16,406 █░░░░ 12% █░░░░ 12%" in lines
    assert lines[-2] == "8000 cards on 1000 nodes: 12 unhealthy, 7988 healthy."
    assert gpubus.run("status", "--state", "unhealthy").stdout.count("Xid 79") == 12
    assert gpubus.run("status", "--all").stdout.count("\n  GPU-") == 8000


def test_split_vanished_and_unjudged_cards_and_a_stuck_node(capsys):
    migs = [
        {"uuid": f"MIG-{n}", "profile": "1c.2g", "gi": 1, "ci": n, "memory": 20480} for n in (0, 1)
    ]
    (before,) = inventories(node("n", card("GPU-a", mig=migs), card("GPU-gone")))
    (now,) = inventories(node("n", card("GPU-a", mig=migs), card("GPU-new", model="\x1b[2J")))
    now = replace(now, delivery=Delivery(serving=False, problem="CDI is off"))
    holder = BookedCard("a/b", "MIG-1", ("MIG-1",), 10240, 50)
    status = node_status(now, all_healthy(before), NodeBookings([holder]))
    cards = status.cards
    assert [(c.uuid, c.verdict.state, c.booked_mib, c.memory_mib) for c in cards] == [
        ("MIG-0", "healthy", 0, 10240),
        ("MIG-1", "healthy", 10240, 10240),
        ("GPU-new", "unknown", 0, 24000),
        ("GPU-gone", "healthy", 0, 0),
    ]
    print_fleet(Fleet({"n": status}, AllocatorState()))
    shown = capsys.readouterr().out
    assert "Takes no pods: CDI is off." in shown and "vanished card" in shown and "?[2J" in shown


def publish_odd_cards(url, confirmed_seconds=None):
    """A degraded card, one without a MIG instance, one that never starts, and no driver."""
    gpu = {"model": "NVIDIA H100", "memory_mib": 81559, "pci": "0000:01:00"}
    slow = Gpu(uuid="GPU-slow", devices=(LogicalDevice("GPU-slow::0"),), **gpu)
    empty = Gpu(uuid="GPU-empty", mig=(), devices=(), **gpu)
    groups = tuple(
        DeviceGroup(
            gpu=uuid, devices=(device,), state=state, reason=reason, message=message,
            action="none", time=datetime.now(UTC),
        )
        for uuid, device, state, reason, message in (
            ("GPU-slow", "GPU-slow::0", "healthy", "degraded", "Its PCIe link is x4."),
            ("0000:2a:00@odd", "0000:2a:00@odd", "unhealthy", "gpu_lost", "RmInitAdapter failed."),
        )
    )  # fmt: skip

    async def publish():
        async with connect(BusSettings(nats_url=url), "test") as bus:
            await bus.create_streams()
            await bus.store(subjects.INVENTORY("odd"), Inventory(node="odd", gpus=(slow, empty)))
            await bus.store(subjects.SUMMARY("odd"), NodeHealth(node="odd", groups=groups))
            bare = Inventory(node="bare", gpus=(), driver_problem="no driver is loaded")
            await bus.store(subjects.INVENTORY("bare"), bare)
            if confirmed_seconds:
                confirmation = StoredConfirmation(valid_seconds=confirmed_seconds, term=1)
                await bus.store(subjects.STORED_CONFIRMATION, confirmation)

    with ThreadPoolExecutor() as pool:  # The browser's event loop may be running in this thread.
        pool.submit(asyncio.run, publish()).result()


@pytest.mark.slow
def test_degraded_and_unusable_cards_are_shown_with_their_cause(nats, gpubus):
    publish_odd_cards(nats.url)
    lines = [" ".join(line.split()) for line in gpubus.run("status").stdout.splitlines()]
    assert "bare Takes no pods: no driver is loaded." in lines
    assert [line.split(" ░")[0] for line in lines[lines.index("") + 2 :]] == [
        "odd card that does not start, H100",
        "0000:2a:00@odd unhealthy",
        "RmInitAdapter failed.",
        "GPU-empty unknown",
        "It is in MIG mode and has no instance, so it takes no pods.",
        "GPU-slow degraded",
        "Its PCIe link is x4.",
        "",
        "3 cards on 1 node: 1 unhealthy, 1 unknown, 1 degraded.",
    ]
    unknown = gpubus.json("status", "--state", "unknown")["devices"]
    assert [(one["device"], one["reason"]) for one in unknown] == [("GPU-empty", "no_mig_instance")]


@pytest.mark.slow
def test_a_gpu_by_its_short_names_and_a_whole_node(nats, gpubus):
    cards = card("GPU-1a2b", pci="0000:4e:00"), card("GPU-1a9f", pci="0000:5f:00")
    Services(gpubus, node("n", *cards), node("m", card("GPU-77", pci="0000:4e:00")))

    def out_of_service():
        return {c["card"] for c in gpubus.json("status")["cards"] if c["state"] == "unhealthy"}

    assert (
        gpubus.run("hold", "--gpu", "1A2", "--reason", "x").stdout
        == "Holding GPU-1a2b of node n.\n"
    )
    gpubus.run("inject", "--gpu", "00000000:5F:00.0", "--xid", 79)
    assert out_of_service() == {"GPU-1a2b", "GPU-1a9f"}
    assert "Xid 79" in gpubus.run("history", "--gpu", "PCI:0000:5f:00").stdout
    for name, error in {
        "GPU-1a": "names 2 GPUs (GPU-1a2b on n, GPU-1a9f on n); give more of the UUID",
        "4e:00.0": "names 2 GPUs (GPU-77 on m, GPU-1a2b on n); add --node",
        "GPU-": "too little",
        "GPU-1a2b::0": "is a device of the GPU GPU-1a2b",
        "GPU-0": "no GPU is named",
    }.items():
        assert error in gpubus.run("clear", "--gpu", name, check=False).stderr
    assert gpubus.run("clear", check=False).returncode == 2
    assert gpubus.run("clear", "--node", "n", "--gpu", "", check=False).returncode == 2

    gpubus.run("hold", "--node", "m", "--reason", "rack move")
    assert gpubus.run("clear", "--node", "n").stdout == "Cleared GPU-1a2b.\nCleared GPU-1a9f.\n"
    assert out_of_service() == {"GPU-77"}
    gpubus.run("clear", "--node", "m", "--gpu", "4e:00.0")
    assert out_of_service() == set()
