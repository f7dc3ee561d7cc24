"""What admission makes of a pod."""

import pytest

from gpubus.model.ascend import load_chips
from gpubus.pods.requests import read_request
from gpubus.pods.resource_names import RefusedError, ResourceNames, ResourceSettings
from gpubus_allocator.admission.rules import admit
from gpubus_allocator.ledger.ledger import Ledger
from tests.allocator.builders import NAMES, SHORT_NAMES, container, pod, typed

P310, C910 = "huawei.com/Ascend310P", "huawei.com/Ascend910C"


def admitted(manifest, names=NAMES, fields=()):
    before = typed(manifest)
    after = admit(before, Ledger(names, in_cluster=True), fields)
    assert admit(after, Ledger(names, in_cluster=True), fields) == after
    assert read_request(after, names) == read_request(before, names)
    return after


def limits(resources, side="limits", names=NAMES):
    after = admitted(pod("p", container("app", resources, side=side)), names)
    written = after.spec.containers[0].resources
    assert written.limits == written.requests
    return {name: int(text) for name, text in written.limits.items()}


def refusal(manifest):
    with pytest.raises(RefusedError) as raised:
        admitted(manifest)
    return raised.value


def long(short):
    return {SHORT_NAMES[name]: value for name, value in short.items()}


@pytest.mark.parametrize("side", ["limits", "requests"])
@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"gpu": 1}, {"gpu": 1}),
        ({"gpu": 2, "cores": 100}, {"gpu": 2, "cores": 100}),
        ({"share": 2, "mib": 3000}, {"share": 2, "mib": 3000}),
        ({"gpu": 2, "mib": 3000}, {"share": 2, "mib": 3000}),
        ({"mib": 3000}, {"share": 1, "mib": 3000}),
        ({"cores": 30}, {"share": 1, "cores": 30}),
        ({"percent": 100}, {"gpu": 1, "percent": 100}),
        ({"gpu": 1, "percent": 0}, {"share": 1, "percent": 0}),
        ({"gpu": 1, "mib": 1, "cores": 250}, {"share": 1, "mib": 1, "cores": 100}),
        ({"mib": "10k"}, {"share": 1, "mib": 10000}),
        ({"mib": "4Gi"}, {"share": 1, "mib": 4096}),
        ({"mib": "512Mi"}, {"share": 1, "mib": 512}),
        ({"mib": "4Mi"}, {"share": 1, "mib": 4}),
        ({"mib": "1.5Gi"}, {"share": 1, "mib": 1536}),
        ({"mib": "1G"}, {"share": 1, "mib": 954}),
        ({"mib": 999999}, {"share": 1, "mib": 999999}),
        ({"gpu": 0}, {"gpu": 0}),
        ({"gpu": 0, "mib": 3000}, {"gpu": 0}),
    ],
)
def test_defaults_and_units(given, written, side):
    assert limits(long(given), side) == long(written)


@pytest.mark.parametrize("side", ["limits", "requests"])
@pytest.mark.parametrize(
    ("asked", "given"),
    [(1, 3072), (4000, 6144), (6144, 6144), (13000, 21527), (24576, 21527), (0, 21527)],
)
def test_ascend_memory_rounds_up(asked, given, side):
    assert limits({P310: 1, f"{P310}-memory": asked}, side) == {P310: 1, f"{P310}-memory": given}


@pytest.mark.parametrize("model", load_chips())
def test_every_chip_is_whole_unless_memory_is_asked(model):
    name, chip = f"huawei.com/{model}", load_chips()[model]
    assert limits({name: 2}) == {name: 2, f"{name}-memory": chip.memory_mib}


@pytest.mark.parametrize("side", ["limits", "requests"])
def test_one_910c_chip_becomes_a_pair(side):
    assert limits({C910: 1}, side)[C910] == 2


def test_910c_outside_a_superpod_is_an_ordinary_chip():
    single = ResourceNames(ResourceSettings(ascend_superpod=False), load_chips())
    assert limits({C910: 3}, names=single)[C910] == 3
    assert limits({f"{C910}-memory": 9000}, names=single) == {C910: 1, f"{C910}-memory": 16384}


def test_an_operator_adds_a_chip(tmp_path):
    path = tmp_path / "chips.yaml"
    path.write_text(
        "chips:\n- {model: Ascend950, chip_name: '950', memory_mib: 1000, capacity_mib: 1024,"
        " templates: {half: 500}}"
    )
    extended = ResourceNames(ResourceSettings(), load_chips(path))
    memory = "huawei.com/Ascend950-memory"
    assert limits({memory: 400}, names=extended)[memory] == 500


@pytest.mark.parametrize("side", ["limits", "requests"])
@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({P310: 1, f"{P310}-memory": 24577}, f"{P310}-memory is 24577; use at most 24576"),
        ({P310: 2, f"{P310}-memory": 4000}, f"{P310}-memory is 4000; use 21527 or none"),
        ({C910: 3}, f"{C910} is 3; use 1 or an even number"),
        ({C910: 1, f"{C910}-memory": 4000}, "a pair cannot be sliced"),
        ({P310: 1, f"{P310}-core": 20}, f"{P310}-core is 20; use 0"),
        (long({"percent": 101}), "gpumem-percentage is 101; use a whole number from 0 to 100"),
        (long({"gpu": "0.5"}), "gpu is 0.5; use a whole number"),
        (long({"gpu": -1}), "gpu is -1; use a whole number"),
        (long({"mib": "16GB"}), "gpumem is 16GB; use a whole number of MiB"),
        (long({"mib": "8Ti"}), "gpumem is 8Ti"),
        ({"nvidia.com/gpumen": 1}, "did you mean nvidia.com/gpumem?"),
        ({"nvidia.com/gpu": 1, "gpubus.dev/share": 1}, "use nvidia.com/gpu alone"),
        ({"nvidia.com/gpu.shared": 1, "nvidia.com/gpumem": 1}, "a replica has none"),
        ({"nvida.com/gpu": 1}, "did you mean nvidia.com/gpu?"),
    ],
)
def test_a_refusal_names_container_field_value_and_remedy(resources, words, side):
    message = str(refusal(pod("p", container(), init=[container("early", resources, side=side)])))
    assert message.startswith("container early: ")
    assert words in message


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"hami.io/gpu-scheduler-policy": "binpak"}, "did you mean binpack?"),
        ({"hami.io/node-scheduler-policy": "mutex"}, "one of binpack, spread"),
        ({"nvidia.com/numa-bind": "yes"}, "one of true, false"),
        ({"nvidia.com/vgpu-mode": "vgpu"}, "one of hami-core, mig, mps"),
        ({"hami.io/device-scoring-weights": "slot=1"}, "three whole numbers"),
        (
            {"huawei.com/vnpu-mode": "hami-core"},
            "huawei.com/vnpu-mode (hami-core) is not supported",
        ),
        ({"hami.io/some-new-thing": "1"}, "hami.io/some-new-thing (1) is not supported"),
        ({"nvidia.com/use-gpu-type": "A10"}, "did you mean nvidia.com/use-gputype?"),
    ],
)
def test_a_setting_is_never_ignored(annotations, words):
    assert words in str(refusal(pod("p", gpu=1, annotations=annotations)))


def test_other_refusals():
    privileged = container("helper", gpu=1) | {"securityContext": {"privileged": True}}
    unlimited = container(mib=100) | {"env": [{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]}
    assert refusal(pod("p", container(gpu=1), privileged)).reason == "privileged"
    assert refusal(pod("p", spec={"containers": []})).reason == "no_containers"
    assert "at most 64" in str(refusal(pod("p", *(container(f"c{n}", mib=1) for n in range(65)))))
    assert refusal(pod("p", unlimited)).reason == "unsupported"


@pytest.mark.parametrize(
    ("labels", "annotations", "words"),
    [
        ({"gpubus.dev/gang": "g"}, {}, "gpubus.dev/gang-size is missing"),
        ({"gpubus.dev/gang": "g"}, {"gpubus.dev/gang-size": "four"}, "is 'four'; with the label"),
        ({"gpubus.dev/gang": "g"}, {"gpubus.dev/gang-size": "0"}, "from 1 to 10000"),
        ({}, {"gpubus.dev/gang-size": "4"}, "needs the label gpubus.dev/gang"),
        ({}, {"gpubus.dev/gang": "g"}, "give it as a label"),
        ({}, {"gpubus.dev/requires-topology": "rack"}, "did you mean gpubus.dev/require-topology?"),
    ],
)
def test_a_gang_that_is_half_declared_is_refused(labels, annotations, words):
    assert words in str(refusal(pod("p", gpu=1, labels=labels, annotations=annotations)))


@pytest.mark.parametrize(
    "manifest",
    [
        pod("p"),
        pod("p", container() | {"resources": {}}),
        pod("p", container() | {"resources": {"limits": {}, "requests": {}}}),
        pod("p", container("app", {"nvidia.com/hostdev": 1})),
        pod("p", gpu=1, labels={"hami.io/webhook": "ignore"}),
        pod("p", gpu=1, spec={"schedulerName": "volcano"}),
    ],
)
def test_pods_that_are_not_ours_stay_as_they_are(manifest):
    assert admitted(manifest) == typed(manifest)


TERM = {"topologyKey": "zone", "labelSelector": {}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


@pytest.mark.parametrize(
    ("spec", "scheduler"),
    [
        ({}, "gpubus"),
        ({"schedulerName": "hami-scheduler"}, "gpubus"),
        ({"nodeName": "n"}, "gpubus"),
        ({"nodeSelector": {"a": "b"}, "tolerations": [{"operator": "Exists"}]}, "gpubus"),
        ({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": []}}}}, "gpubus"),
        ({"volumes": [{"name": "v", "projected": {}}, {"name": "w", "emptyDir": {}}]}, "gpubus"),
        ({"priority": 5, "preemptionPolicy": "Never"}, "gpubus"),
        ({"priority": -5, "priorityClassName": "low"}, "gpubus"),
        ({"priority": 5}, "gpubus"),
        ({"schedulerName": "gpubus-extended"}, "gpubus-extended"),
        ({"schedulerName": "gpubus", "resourceClaims": [{"name": "c"}]}, "gpubus-extended"),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}, "gpubus-extended"),
        ({"volumes": [{"name": "v", "ephemeral": {}}]}, "gpubus-extended"),
        ({"affinity": {"podAntiAffinity": {REQUIRED: [TERM]}}}, "gpubus"),
        ({"affinity": {"podAffinity": {REQUIRED: [TERM]}}}, "gpubus"),
        ({"affinity": {"nodeAffinity": {PREFERRED: [{}]}}}, "gpubus"),
        ({"topologySpreadConstraints": [{}]}, "gpubus"),
        ({"initContainers": [container("i") | {"ports": [{"hostPort": 80}]}]}, "gpubus"),
        ({"aFieldFromTheFuture": {}}, "gpubus-extended"),
    ],
)
def test_the_choice_of_scheduler(spec, scheduler):
    assert admitted(pod("p", gpu=1, spec=spec), fields=spec).spec.scheduler_name == scheduler


def test_only_our_cdi_spec_grants_a_card():
    greedy = container("plain") | {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    after = admitted(pod("p", container("app", {"nvidia.com/priority": 0}, gpu=1), greedy))
    assert [{one.name: one.value for one in each.env} for each in after.spec.containers] == [
        {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_TASK_PRIORITY": "0"},
        {"NVIDIA_VISIBLE_DEVICES": "void"},
    ]


def test_a_copied_assignment_is_dropped():
    copied = {"gpubus.dev/devices": "{}", "hami.io/vgpu-node": "n", "team": "a"}
    assert admitted(pod("p", gpu=1, annotations=copied)).metadata.annotations == {"team": "a"}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"initContainers": [container(f"i{n}") for n in range(128)]}, "129 containers"),
        ({"topologySpreadConstraints": [{}] * 33}, "33 pod affinity terms and spread constraints"),
        ({"nodeSelector": {str(n): "" for n in range(1025)}}, "1025 requirements"),
    ],
)
def test_a_pod_that_is_too_large_to_schedule_is_refused(spec, words):
    assert f"the pod has {words}" in str(refusal(pod("p", gpu=1, spec=spec)))


@pytest.mark.parametrize("key", ["nvidia.com/use-gputype", "nvidia.com/nouse-gpuuuid"])
def test_so_is_one_with_an_endless_list(key):
    assert refusal(pod("p", gpu=1, annotations={key: "x," * 2000})).reason == "too_large"
