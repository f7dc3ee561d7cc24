"""A simulated on-demand card through the real services and commands."""

import pytest

from tests.allocator.builders import node, write_fleet
from tests.allocator.test_mig_on_demand import a100, mig_pod
from tests.cli.services import Services
from tests.rig import wait_until


@pytest.mark.slow
def test_status_shows_one_layout_and_an_xid_takes_out_only_its_slices(nats, gpubus):
    services = Services(gpubus, node("n", a100()))

    def shown():
        return {one["device"].partition("::")[2]: one for one in gpubus.json("status")["devices"]}

    assert list(shown()) == ["7g.40gb@0-7"]
    services.submit(mig_pod("small", "1g.5gb"))
    layout = shown()
    assert {position: one["pods"] for position, one in layout.items()} == {
        "1g.5gb@6-6": ["default/small"],
        "2g.10gb@4-5": [],
        "4g.20gb@0-3": [],
    }
    services.inject("n", "GPU-a", 46, "--gi", layout["1g.5gb@6-6"]["gi"])
    wait_until(lambda: shown()["1g.5gb@6-6"]["state"] == "unhealthy")
    gpubus.run("release", "small")
    services.submit(mig_pod("half", "3g.20gb"))
    assert services.holders() == {"default/half": ["GPU-a::3g.20gb@0-3"]}
    assert {position: one["state"] for position, one in shown().items()} == {
        "3g.20gb@0-3": "healthy",
        "2g.10gb@4-5": "healthy",
        "1g.10gb@6-7": "unhealthy",
    }
    gpubus.run("repair", "--node", "n", "--gpu", "GPU-a")
    wait_until(lambda: {one["state"] for one in shown().values()} == {"healthy"})


def test_an_agent_refuses_on_demand_cards_that_it_could_not_serve(gpubus, tmp_path):
    (tmp_path / "kubeconfig").touch()
    fleet = write_fleet(tmp_path / "fleet.json", [node("n", a100())])
    without_kubelet = "--mig", "on-demand", "--delivery", "none", "--state-dir", tmp_path
    with_dra = "--fleet", fleet, "--delivery", "dra", "--kubeconfig", tmp_path / "kubeconfig"
    for flags in (without_kubelet, with_dra):
        ended = gpubus.run("node-agent", "--node", "n", *flags, check=False)
        assert ended.returncode and "with --delivery device-plugin" in ended.stderr
