"""Every test here runs on each supported NATS server."""

import os

import pytest

from gpubus.base.settings import BusSettings
from tests.rig import NatsServer
from tests.rig.nats import DEBIAN_RELEASES, SecureNats, nats_program


@pytest.fixture(scope="session", params=DEBIAN_RELEASES)
def program(request):
    if found := nats_program(request.param):
        return found
    if os.environ.get("CI"):
        pytest.fail("nats-server 2.9 and 2.10 come from Debian")
    if request.param_index:
        pytest.skip("only on Debian are both versions of nats-server fetched")
    return None  # the one on PATH


@pytest.fixture
def nats(tmp_path, program):
    with NatsServer(tmp_path, program=program) as server:
        yield server


@pytest.fixture
def settings(nats):
    return BusSettings(nats_url=nats.url)


@pytest.fixture
def secure(tmp_path, program):
    with SecureNats(tmp_path, program=program) as server:
        yield server
