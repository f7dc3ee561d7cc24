"""Parts of the agent that need no bus."""

from pathlib import Path

from gpubus_node_agent.hardware import supervisor


def test_the_gpu_operators_driver_is_used_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_GPU_OPERATOR_DRIVER_ROOT", tmp_path)
    monkeypatch.setattr(supervisor, "_HOST_ROOT", tmp_path / "host")
    assert supervisor.find_driver_root() == Path("/")
    (tmp_path / "host").mkdir()
    assert supervisor.find_driver_root() == tmp_path / "host"
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "usr/bin/nvidia-smi").touch()
    assert supervisor.find_driver_root() == tmp_path
