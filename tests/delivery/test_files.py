"""The files in which delivery remembers what it gave."""

import pytest

from gpubus.base.errors import UserError
from gpubus_node_agent.delivery.files import StateFile


def test_a_state_file_of_the_first_format_is_read(tmp_path):
    (tmp_path / "state").write_text('{"version":1,"by_uid":{"p":7}}')
    assert StateFile(tmp_path / "state", int).by_uid == {"p": 7}


def test_a_state_file_of_a_later_format_is_refused_whatever_its_shape(tmp_path):
    (tmp_path / "state").write_text('{"version":99,"by_uid":[]}')
    with pytest.raises(UserError, match="has format 99; this gpubus reads 1"):
        StateFile(tmp_path / "state", int)
