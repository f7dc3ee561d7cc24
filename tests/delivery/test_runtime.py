"""Whether CDI is on, going by the keys that each containerd has in its status."""

import json

import pytest

from gpubus_node_agent.delivery.kubelet.runtime import config_problem

FOLDERS = {"cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"]}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        pytest.param({"enableSelinux": False}, "has no CDI", id="1.6"),
        pytest.param(FOLDERS | {"enableCDI": False}, "switched off", id="1.7 by default"),
        pytest.param(FOLDERS | {"enableCDI": True}, None, id="2.0"),
        pytest.param(FOLDERS | {"enableCDI": None}, None, id="2.2 unset"),
        pytest.param(FOLDERS, None, id="2.4"),
    ],
)
def test_only_an_explicit_false_or_an_old_version_means_off(config, problem):
    found = config_problem("containerd", json.dumps(config))
    assert problem in found if problem else found is None
