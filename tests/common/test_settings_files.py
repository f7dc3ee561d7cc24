"""Fleet files, chip files and node overrides."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.model.ascend import load_chips
from gpubus.simulation.fleet_file import load_fleet
from gpubus_node_agent.settings import Sharing

FLEET = """\
nodes:
  - name: l4
    count: 2
    cpu: 64
    labels: {version: 1.10}
    taints: [{key: gpu, effect: NoSchedule}]
    enforcement: mps
    devices:
      - {model: NVIDIA L4, memory: 24576, count: 4}
"""
CHIPS = """\
chips:
  - model: Ascend999
    chip_name: 999
    memory_mib: 1000
    capacity_mib: 1024
    templates: {half: 500}
    paired: true
"""
OVERRIDES = "nodes:\n  - name: l4-*\n    replicas: 4\n    memory_scaling: 1.5\n"
SAVED = {
    "clean": lambda text: text,
    "CRLF and a byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty documents": lambda text: f"---\n# nothing\n---\n{text}---\n",
    "comments": lambda text: text.replace("\n", "  # so\n\n"),
    "numbers in quotes": lambda text: re.sub(r"(?<=: )([\d.]+)", r'"\1"', text),
    "anchors": lambda text: re.sub(r"\A(\w+):(.*)", r"x-all: &all\2\1: *all", text, flags=re.S),
}


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (tmp_path / "file.yaml").write_bytes(text.encode())
        return tmp_path / "file.yaml"

    return saved


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(saved, save):
    first, second = load_fleet(saved(save(FLEET)), {})
    assert (first.node, second.node, first.machine.cpu_millicores) == ("l4-0", "l4-1", 64000)
    assert first.machine.labels == {"version": "1.10"}
    assert [(gpu.memory_mib, len(gpu.devices)) for gpu in first.gpus] == [(24576, 10)] * 4

    chip = load_chips(saved(save(CHIPS)))["Ascend999"]
    assert (chip.chip_name, chip.slots, chip.paired) == ("999", 2, True)

    sharing = Sharing(node_overrides=saved(save(OVERRIDES))).on_node("l4-7")
    assert (sharing.replicas, sharing.memory_scaling) == (4, 1.5)


def test_uuids_are_the_same_in_every_run_and_version(saved):
    assert (
        load_fleet(saved(FLEET), {})[0].gpus[0].uuid == "GPU-14236dd4-6f13-5fc9-8aef-4cf641dd4e4f"
    )


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("memory:", "memroy:", "at nodes[0].devices[0]: unknown key memroy; did you mean memory?"),
        ("nodes:", "Nodes:", "file.yaml: unknown key Nodes; did you mean nodes?"),
        ("cpu:", "replicas:", "at nodes[0]: unknown key replicas; the keys are name, count,"),
        (
            "NoSchedule",
            "noschedule",
            "taints[0].effect: unknown value 'noschedule'; did you mean NoS",
        ),
        ("mps", "off", "at nodes[0].enforcement: unknown value 'off'; use hami-core, mps, none"),
        ("count: 2", "count: two", "at nodes[0].count: expected a whole number, got 'two'"),
        ("model: NVIDIA L4, ", "", "at nodes[0].devices[0]: missing key model"),
        ("24576", "24GB", "node l4-0: '24GB' is not a quantity"),
        ("memory: 24576, ", "", "NVIDIA L4 needs its memory"),
        ("NVIDIA L4", "Ascend910b3", "did you mean Ascend910B3?"),
        ("name: l4", "name: L4", "use lower-case letters"),
        ("count: 4", "uuid: GPU-a", "the UUID GPU-a is used 2 times"),
        ("count: 4", "count: 65", "count: expected a whole number <= 64"),
        ("count: 2", "count: 100001", "count: expected a whole number <= 100000"),
    ],
)
def test_mistakes_in_a_fleet_file(saved, right, wrong, error):
    with pytest.raises(UserError, match=re.escape(error)):
        load_fleet(saved(FLEET.replace(right, wrong)), load_chips())


def test_a_fleet_too_large_to_build(saved):
    huge = FLEET.replace("count: 2", "count: 100000").replace("count: 4", "count: 8")
    with pytest.raises(UserError, match="8000000 logical devices; the limit is 5000000"):
        load_fleet(saved(huge), {})


LABELS = ", ".join(f"k{n}: v" for n in range(51))
INSTANCES = ", ".join(f"{{profile: 1g.5gb, gi: {n}, memory: 5Gi}}" for n in range(7))


@pytest.mark.parametrize(
    ("node", "copies", "error"),
    [
        ("devices: []", 2000, "200000000 nodes; the limit is 100000"),
        ("devices: [{model: A, memory: 1Gi, count: 50, replicas: 1}]", 1, "5000000 cards and MIG"),
        (f"devices: [{{model: A, memory: 40Gi, mig: [{INSTANCES}]}}]", 1, "800000 cards and MIG"),
        (f"labels: {{{LABELS}}}, devices: []", 1, "5100000 labels and taints; the limit is"),
    ],
    ids=["nodes", "cards", "instances", "labels"],
)
def test_counts_that_multiply_past_a_limit(saved, node, copies, error):
    nodes = "".join(f"- {{name: n{n}, count: 100000, {node}}}\n" for n in range(copies))
    with pytest.raises(UserError, match=error):
        load_fleet(saved(f"nodes:\n{nodes}"), {})


def test_a_chips_slots_count_as_logical_devices(saved):
    (chip, *_) = load_chips().values()
    chips = {chip.model: replace(chip, memory_mib=10**9, templates={"tiny": 1})}
    with pytest.raises(UserError, match="1000000000 logical devices"):
        load_fleet(saved(f"nodes: [{{name: a, devices: [{{model: {chip.model}}}]}}]"), chips)


def test_an_endless_fleet_file():
    with pytest.raises(UserError, match="larger than the limit of 16 MiB"):
        load_fleet(Path("/dev/zero"), {})


def test_mistakes_in_the_other_files(saved):
    with pytest.raises(
        UserError, match=r"chips\[0\]: unknown key template; did you mean templates"
    ):
        load_chips(saved(CHIPS.replace("templates", "template")))
    with pytest.raises(UserError, match=r"nodes\[0\]: unknown key replica; did you mean replicas"):
        Sharing(node_overrides=saved(OVERRIDES.replace("replicas", "replica"))).on_node("n")
