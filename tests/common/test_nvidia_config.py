"""The configuration file of NVIDIA's device plugin."""

import pytest

from gpubus.base.errors import UserError
from gpubus.nvidia_config import CONFIG_LABEL, MIG_STRATEGY_LABEL, choose_config, read_config
from gpubus.protocol.inventory import NvidiaPlugin

SLICED = """\
version: v1
flags:
  migStrategy: single
  failOnInitError: true
  plugin: {passDeviceSpecs: false, deviceListStrategy: [envvar]}
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
    - {name: nvidia.com/gpu, replicas: 4, devices: [0, 1], rename: ignored}
    - {name: mig-1g.10gb.me, replicas: 2}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, labels=None):
        (tmp_path / "config").write_text(text)
        return read_config(tmp_path / "config").on_node(labels or {})

    return read


def test_time_slicing(read):
    replicas = {"gpu": 4, "mig-1g.10gb.me": 2}
    assert read(SLICED) == NvidiaPlugin(mig_single=True, replicas=replicas, renamed=True)
    assert not read(SLICED, {MIG_STRATEGY_LABEL: "mixed"}).mig_single


def test_mps_gives_one_replica_each_unless_told_otherwise(read):
    assert read(SLICED.replace("timeSlicing", "mps")).one_replica_each
    relaxed = read(SLICED.replace("timeSlicing:", "mps:\n    failRequestsGreaterThanOne: false"))
    assert (relaxed.mps, relaxed.one_replica_each) == (True, False)


@pytest.mark.parametrize("text", ["", "version: v1\n", "flags:\nsharing:\n", "sharing: {}"])
def test_no_sharing(read, text):
    assert read(text) == NvidiaPlugin()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("replicas: 4", "replicas: 1", r"resources\[0\].replicas: .* >= 2"),
        ("timeSlicing", "timeslicing", "did you mean timeSlicing"),
        ("migStrategy", "migstrategy", "did you mean migStrategy"),
        ("nvidia.com/gpu", "nvidia.com/gpus", r"resources\[0\].name"),
        ("v1", "v2", "version: unknown value"),
        ("version: v1", "kind: ConfigMap", "is a ConfigMap; give a folder"),
    ],
)
def test_a_slip_is_refused_by_name(read, old, new, words):
    with pytest.raises(UserError, match=words):
        read(SLICED.replace(old, new))


def test_which_file_of_a_folder_applies(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "a100").touch()
    assert choose_config(tmp_path, {}, None) is None
    assert choose_config(tmp_path, {}, "a100").name == "a100"
    (tmp_path / "default").touch()
    assert choose_config(tmp_path, {}, None).name == "default"
    assert choose_config(tmp_path, {CONFIG_LABEL: "a100"}, "default").name == "a100"
    with pytest.raises(UserError, match="no configuration named t4"):
        choose_config(tmp_path, {CONFIG_LABEL: "t4"}, "a100")
