"""docs/configuration.md says what the code does."""

import re

from gpubus.model import ascend
from gpubus.model.ascend import load_chips
from gpubus.simulation import fleet_file
from gpubus_node_agent import settings
from tests.cli.reference import MARKER, PAGE, current_page


def test_the_flags_are_current():
    assert PAGE.read_text() == current_page(), "run `python -m tests.cli.reference`"


def test_every_key_of_the_files_is_listed():
    prose = PAGE.read_text().partition(MARKER)[0]
    for struct in (
        fleet_file._Node,
        fleet_file._Device,
        fleet_file._Mig,
        ascend.Chip,
        settings._Override,
    ):
        assert [key for key in struct.__struct_fields__ if f"`{key}`" not in prose] == []


def test_the_examples_load(tmp_path):
    paths = [tmp_path / name for name in ("fleet", "chips", "overrides")]
    for path, text in zip(
        paths, re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.S), strict=True
    ):
        path.write_text(text)
    assert [one.node for one in fleet_file.load_fleet(paths[0], load_chips())] == [
        "l4-0",
        "l4-1",
        "a100",
        "npu",
    ]
    assert load_chips(paths[1])["Ascend910X"].slots == 4
    assert settings.Sharing(node_overrides=paths[2]).on_node("dev-1").replicas == 20
