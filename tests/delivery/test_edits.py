"""From devices and the driver's spec to CDI edits, and from another plugin's answer to devices."""

import pytest

from gpubus.cards import read_cards
from gpubus.model.devices import Gpu, card_replicas
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Inventory
from gpubus_node_agent.delivery.cdi import nvidia_spec
from gpubus_node_agent.delivery.cdi.edits import NodeDevices, WithheldError, container_edits
from gpubus_node_agent.delivery.foreign import foreign_devices
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry, read_checkpoint
from gpubus_node_agent.delivery.settings import DeliverySettings

CONTAINERISED_DRIVER = """
cdiVersion: "0.5.0"
kind: nvidia.com/gpu
annotations: {made-by: a later toolkit}
devices:
  - name: all
    containerEdits:
      deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]
containerEdits:
  deviceNodes:
    - {path: /dev/nvidiactl, hostPath: /run/nvidia/driver/dev/nvidiactl, major: 195, minor: 255}
    - {path: /dev/nvidia1}
"""


def node_devices(enforcement="none", memory_scaling=1.0, **fields):
    gpus = (
        Gpu(
            uuid="A", model="L4", memory_mib=24000, pci="0000:9a:00", devices=card_replicas("A", 2)
        ),
        Gpu(
            uuid="B", model="T4", memory_mib=16000, pci="0000:1a:00", devices=card_replicas("B", 2)
        ),
        Gpu(
            uuid="N",
            vendor="ascend",
            model="Ascend310P",
            memory_mib=21527,
            pci="0000:81:00",
            devices=card_replicas("N", 7),
        ),
    )
    return NodeDevices(
        simulated=False,
        cards=read_cards(Inventory(node="n", gpus=gpus, memory_scaling=memory_scaling)),
        nodes={"A": ("/dev/nvidia0",), "B": ("/dev/nvidia1",), "N": ("/dev/davinci4",)},
        unusable={},
        enforcement=enforcement,
        **fields,
    )


def edits(node, cores=0, **memory_by_card):
    devices = [
        AssignedDevice(gpu=card, device=f"{card}::0", memory_mib=mib, cores=cores)
        for card, mib in memory_by_card.items()
    ]
    return container_edits(devices, node, DeliverySettings())


def test_devices_are_listed_in_annotation_order_and_limits_in_pci_order():
    assert {
        "GPUBUS_DEVICES=A::0,B::0",
        "CUDA_DEVICE_MEMORY_LIMIT_0=8000m",
        "CUDA_DEVICE_MEMORY_LIMIT_1=12000m",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=8000M,1=12000M",
    } <= set(edits(node_devices("mps"), A=12000, B=8000).env)


def test_hami_core_is_preloaded_only_where_it_has_work():
    assert not edits(node_devices("hami-core"), cores=100, A=24000).mounts
    assert edits(node_devices("hami-core"), cores=50, A=24000).mounts
    assert "CUDA_OVERSUBSCRIBE=true" in edits(node_devices("hami-core", 2), cores=100, A=48000).env


def test_part_of_a_card_is_withheld_where_nothing_enforces_it():
    assert edits(node_devices(None), cores=100, A=24000).env
    with pytest.raises(WithheldError, match="HAMi-core's library is not at /usr/local/vgpu"):
        edits(node_devices(None), A=1000)


def test_a_containerised_driver_keeps_its_root_and_shares_no_card(tmp_path):
    (tmp_path / "nvidia.yaml").write_text(CONTAINERISED_DRIVER)
    node = node_devices(driver=nvidia_spec.read_spec(nvidia_spec.find_spec(tmp_path)))

    nodes = (node.shared_edits + edits(node, A=1000)).device_nodes

    assert {one.path: one.host_path for one in nodes} == {
        "/dev/nvidiactl": "/run/nvidia/driver/dev/nvidiactl",
        "/dev/nvidia0": "/run/nvidia/driver/dev/nvidia0",
    }


@pytest.mark.parametrize(
    "text", ["", "kind: [", CONTAINERISED_DRIVER.replace("nvidia.com", "management.nvidia.com")]
)
def test_an_unusable_driver_spec_names_the_remedy(tmp_path, text):
    (tmp_path / "nvidia.yaml").write_text(text)
    assert "nvidia-ctk cdi generate" in nvidia_spec.read_spec(tmp_path / "nvidia.yaml")


@pytest.mark.parametrize("text", ["", "{}", '{"Data": {"Entries": []}}', "\xff"])
def test_a_checkpoint_of_another_shape_is_unreadable_not_empty(tmp_path, text):
    (tmp_path / "checkpoint").write_text(text)
    assert "cannot be read" in read_checkpoint(tmp_path / "checkpoint")
    assert read_checkpoint(tmp_path / "none") == []


@pytest.mark.parametrize(
    ("tokens", "env", "expected"),
    [
        (["A"], {"NVIDIA_VISIBLE_DEVICES": "1"}, [("A", 24000)]),
        (["B::5"], {}, [("B::5", 1)]),
        (["A-3"], {"NVIDIA_VISIBLE_DEVICES": "B", "CUDA_DEVICE_MEMORY_LIMIT_0": "9m"}, [("B", 9)]),
        (["Ascend310P-4"], {"ASCEND_VISIBLE_DEVICES": "4"}, [("N", 21527)]),
        (["A-3"], {}, []),
    ],
)
def test_what_another_plugin_gave(tokens, env, expected):
    entry = Entry(pod_uid="p", container="c", resource="r", tokens=tokens, nonce=None, env=env)
    assert [
        (one.device, one.memory_mib) for one in foreign_devices(entry, node_devices())
    ] == expected
