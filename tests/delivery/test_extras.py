"""IMEX channels, GPUDirect Storage, GDRCopy and MOFED, on a node whose devices are /dev/null."""

import pytest

from gpubus_node_agent.delivery.cdi.extras import with_extras
from gpubus_node_agent.delivery.cdi.spec import DeviceNode, Edits, Spec
from gpubus_node_agent.delivery.settings import ExtraDevices
from tests.delivery.test_edits import node_devices

DRIVER = "/run/nvidia/driver"
CHANNEL = "/dev/nvidia-caps-imex-channels/channel0"
CONTROL = DeviceNode(path="/dev/nvidiactl", host_path=f"{DRIVER}/dev/nvidiactl")
SPEC = Spec(
    cdi_version="0.5.0",
    kind="nvidia.com/gpu",
    devices=(),
    container_edits=Edits(device_nodes=(CONTROL,)),
)
IN_DRIVER = [CHANNEL, "/dev/nvidia-fs0", "/dev/nvidia-fs1", "/dev/gdrdrv"]
ON_HOST = ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
ALL = ExtraDevices(
    imex_channel_ids=(0,), gds_enabled=True, gdrcopy_enabled=True, mofed_enabled=True
)


@pytest.fixture
def root(tmp_path):
    others = ["/dev/infiniband/umad0", "/dev/gdrdrv", DRIVER + CHANNEL.replace("0", "1")]
    for path in (*(DRIVER + one for one in IN_DRIVER), *ON_HOST, *others):
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).symlink_to("/dev/null")
    (tmp_path / "run/udev").mkdir()
    return tmp_path


def test_nothing_is_added_unasked(root):
    assert with_extras(SPEC, ExtraDevices(), root) == SPEC


def test_every_container_gets_what_is_switched_on(root):
    edits = node_devices(driver=with_extras(SPEC, ALL, root)).shared_edits
    wanted = {path: DRIVER + path for path in (CONTROL.path, *IN_DRIVER)}
    assert {one.path: one.host_path for one in edits.device_nodes} == wanted | {
        path: path for path in ON_HOST
    }
    assert [(one.container_path, one.options[0]) for one in edits.mounts] == [("/run/udev", "ro")]
    assert edits.env == ("NVIDIA_GDS=enabled", "NVIDIA_GDRCOPY=enabled", "NVIDIA_MOFED=enabled")


def test_what_the_node_lacks_is_left_out_unless_it_is_required(tmp_path):
    (tmp_path / "run/udev").mkdir(parents=True)
    edits = with_extras(SPEC, ALL, tmp_path).container_edits
    assert (edits.device_nodes, edits.mounts) == ((CONTROL,), ())
    required = ExtraDevices(imex_channel_ids=(0,), imex_required=True)
    assert with_extras(SPEC, required, tmp_path).startswith(f"{CHANNEL} does not exist")
