"""From processes to pods, and from measurements to averages and GPU time."""

import msgspec
import pytest

from gpubus.cards import read_cards
from gpubus.kube.objects import Pod
from gpubus.model.devices import Gpu, MigInstance, card_replicas, mig_devices
from gpubus.pods.tenants import ANY_CONTAINER, Tenant
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.usage import NodeUsage, PodUse
from gpubus_cli.output.usage_totals import totals
from gpubus_node_agent.driver.samples import GpuProcess, Sampled
from gpubus_node_agent.usage.attribution import Located, attribute, card_of
from gpubus_node_agent.usage.bookings import of_tenants
from gpubus_node_agent.usage.hami_metrics import hami_series
from gpubus_node_agent.usage.history import History
from gpubus_node_agent.usage.processes import Owner, Owners
from tests.usage.cgroups import LAYOUTS

UID, OTHER_UID = "0b7e2c1a-1111-4222-8333-444455556666", "9f0e2c1a-1111-4222-8333-444455556666"
ID, OTHER_ID = "a1" * 32, "b2" * 32
MIG = MigInstance("MIG-1", "2g.20gb", 3, 0, 20000)
INVENTORY = Inventory(
    node="n",
    gpus=(
        Gpu(uuid="A", model="M", memory_mib=80000, pci="0000:1a:00", devices=card_replicas("A", 4)),
        Gpu(
            uuid="B", model="M", memory_mib=80000, pci="0", mig=(MIG,), devices=mig_devices(MIG, 1)
        ),
    ),
)
CARDS = read_cards(INVENTORY)
MEASURED = {"A": Sampled("A", tells_cores=True), "MIG-1": Sampled("B")}


def pod(name="p", uid=UID, **ids):
    ids = ids or {"app": ID}
    statuses = [
        {"name": name, "containerID": f"cri-o://{own}", "state": {"running": {}}}
        for name, own in ids.items()
    ]
    manifest = {
        "metadata": {"namespace": "team", "name": name, "uid": uid},
        "spec": {"containers": [{"name": name} for name in ids]},
        "status": {"containerStatuses": statuses},
    }
    return msgspec.convert(manifest, Pod)


def share(memory_mib=8000, cores=25):
    return (AssignedDevice(gpu="A", device="A::0", memory_mib=memory_mib, cores=cores),)


def process(mib, cores, container="app", card="A"):
    return Located(GpuProcess(1, mib, cores), card, Owner(UID, container), "team/p")


def use_of(*processes, devices=None, samples=MEASURED):
    tenant = Tenant(pod(app=ID, side=OTHER_ID), devices or {"app": share()})
    (use,), unassigned = attribute(of_tenants([tenant], CARDS), processes, samples)
    return use, unassigned


def figures(use):
    return use.used_mib, use.used_cores


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_container_is_found_in_every_layout(layout):
    owners = Owners([pod("other", OTHER_UID, app=OTHER_ID), pod()])
    assert owners.of_cgroups(LAYOUTS[layout](UID, ID)) == Owner(UID, "app", ID)


def test_cgroups_of_no_known_container():
    owners = Owners([pod(), pod("other", OTHER_UID, app=OTHER_ID)])
    assert owners.of_cgroups("0::/user.slice/session-3.scope\n") == Owner()
    assert owners.of_cgroups(f"0::/system.slice/docker-{'c' * 64}.scope\n") == Owner()
    assert owners.of_cgroups(f"0::/kubepods/pod{UID}/{'c' * 64}\n") == Owner(UID)


def test_a_tenant_cannot_pass_for_another_by_naming_a_cgroup():
    owners = Owners([pod(), pod("other", OTHER_UID, app=OTHER_ID)])
    forged = f"pod{OTHER_UID}/{OTHER_ID}\n"
    assert owners.of_cgroups(f"0::/kubepods/pod{UID}/{ID}/{forged}") == Owner(UID, "app", ID)
    assert owners.of_cgroups(f"0::/k8s.io/{ID}/{forged}") == Owner(UID, "app", ID)
    assert owners.of_cgroups(f"0::/kubepods/pod{UID}/{'c' * 64}/{forged}") == Owner(UID)


def test_processes_add_up_and_having_none_is_zero():
    use, _ = use_of(process(1000, 5), process(500, 7.5))
    assert figures(use) == figures(use.containers[0]) == (1500, 12.5)
    assert (use.booked_gpus, use.idle_gpus) == (0.25, 0.125)
    assert figures(use_of()[0]) == (0, 0)


def test_what_is_not_known_is_absent():
    assert figures(use_of(samples={})[0]) == (None, None)
    assert figures(use_of(process(None, 5), process(500, 1))[0]) == (None, 6)
    assert figures(use_of(Located(GpuProcess(7, 100, 9), "A", None))[0]) == (None, None)
    just_started, unassigned = use_of(process(300, 4, container=""))
    assert figures(just_started) == (300, 4)
    assert figures(just_started.containers[0]) == (None, None)
    assert not unassigned


def test_a_mig_instance_tells_memory_alone():
    card = card_of("B", GpuProcess(1, 0, None, 3, 0), CARDS)
    devices = {"app": (CARDS["MIG-1"].whole(),)}
    use, _ = use_of(process(900, None, card=card), devices=devices)
    assert (figures(use), use.booked_gpus, use.idle_gpus) == ((900, None), 0.25, None)
    assert figures(use_of(devices=devices)[0]) == (0, None)


def test_another_container_or_card_is_no_assignment():
    strays = [process(100, 1, container="side"), process(200, None, card="MIG-1")]
    use, unassigned = use_of(*strays)
    assert (figures(use), unassigned) == ((0, 0), strays)


def test_a_claim_is_for_any_container_and_is_split_between_its_pods():
    claim = {ANY_CONTAINER: (CARDS["A"].whole(),)}
    use, unassigned = use_of(process(100, 1, container="side"), devices=claim)
    assert (figures(use), use.booked_gpus, unassigned) == ((100, 1), 1, [])
    sharing = of_tenants([Tenant(pod(name), claim) for name in "pq"], CARDS)
    assert [one.booked_gpus for one in sharing] == [0.5, 0.5]


def report(**cores_by_pod):
    booked = {"card": "A", "booked_mib": 100, "booked_cores": 50, "booked_gpus": 0.5}
    pods = (
        PodUse(namespace="team", name=name, used_mib=40, used_cores=cores, **booked)
        for name, cores in cores_by_pod.items()
    )
    return NodeUsage(node="n", pods=tuple(pods))


def test_cores_are_averaged_and_gpu_time_is_counted():
    history = History(period_seconds=5, stale_seconds=15)
    for at, cores in ((100, 0), (105, 20), (110, 40)):
        history.record(report(measured=cores, mig=None), at)
    assert [one.used_cores for one in history.report(111).pods] == [20, None]
    count = history.by_namespace["team"]
    assert (count.booked_measured, count.booked_unmeasured, count.used) == (5, 5, 3)
    assert history.report(126) is None

    history.record(report(measured=100), 210)  # Nobody knows what happened in between.
    assert (count.booked_measured, count.booked_unmeasured, count.used) == (5, 55, 3)
    history.record(report(), 4000)
    assert not history.by_namespace


def test_totals_leave_out_what_is_not_measured():
    reports = [report(mig=None, bursting=90, lazy=10)]
    assert [(t.name, t.idle_gpus) for t in totals(reports, "pod")] == [
        ("team/lazy", 0.4),
        ("team/bursting", 0),
        ("team/mig", None),
    ]
    (team,) = totals(reports, "namespace")
    assert (team.booked_gpus, team.used_gpus, team.idle_gpus) == (1.5, 1, 0.4)
    assert (team.pods, team.unmeasured_pods, team.idle_mib) == (3, 1, 180)


def test_hamis_names_labels_and_scales():
    usage = NodeUsage(node="n", knows_pods=True, pods=(use_of(process(1000, 12))[0],))
    series = {
        name: (labels, value)
        for name, labels, value in hami_series(usage, INVENTORY, "both")
        if "B" not in labels.values()
    }
    own = {"namespace": "team", "pod": "p", "container": "app"}
    own |= {"vdevice_index": "0", "device_uuid": "A"}
    assert series["hami_vgpu_memory_used_bytes"] == (own, 1000 << 20)
    assert series["hami_vgpu_memory_limit_bytes"] == (own, 8000 << 20)
    assert series["hami_container_device_utilization_ratio"] == (own, 12)
    assert series["hami_gpu_core_allocated_ratio"][1] == 25
    assert series["hami_node_gpu_memory_allocated_ratio"][1] == 0.1
    legacy = ("podnamespace", "podname", "ctrname", "vdeviceid", "deviceuuid")
    assert tuple(series["vGPU_device_memory_usage_in_bytes"][0]) == legacy
    assert not list(hami_series(usage, INVENTORY, "none"))
