"""Seeded fleets and pods."""

from tests.allocator.builders import card, container, node, pod

CARDS_PER_NODE = 8
CARD_MIB = 81920
ZONES = "abcd"
HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PRIORITIES = {"batch": 100, "service": 1000, "urgent": 100_000}
REPLICAS = 10
_DRIVER = "disk.example.com"


def fleet(nodes):
    """Nodes of eight cards, in four zones."""
    cards = card(model="NVIDIA H100", memory=CARD_MIB, count=CARDS_PER_NODE)
    return [
        node(zone, cards, count=nodes // len(ZONES), cpu=192, memory="2Ti", labels={"zone": zone})
        for zone in ZONES
    ]


def share(rng, name="app", scale=1.0):
    """Part of a card, of a size that seldom repeats."""
    return container(
        name,
        gpu=1,
        mib=int(scale * rng.choice([4, 8, 12, 16, 24, 40]) * rng.randint(800, 1024)),
        cores=rng.choice([0, 0, 10, 20, 30]),
        cpu="500m",
        memory="2Gi",
    )


def mixed_pod(rng, name):
    """Mostly shares of a card, some whole cards, and a few with several containers."""
    roll = rng.random()
    if roll < 0.7:
        return pod(name, share(rng))
    if roll < 0.8:
        return pod(name, share(rng), share(rng, "second"), init=[share(rng, "init")])
    return pod(name, gpu=rng.choice([1, 1, 1, 1, 2, 2, 4]), cpu=2, memory="16Gi")


def demanding_pod(rng, name):
    """A node selector, required affinity, a model list, and three or four GPU containers."""
    rule = {"key": "zone", "operator": "NotIn", "values": [rng.choice(ZONES)]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
    return pod(
        name,
        *(share(rng, f"app-{n}") for n in range(rng.randint(2, 3))),
        init=[share(rng, "init")],
        annotations={"nvidia.com/use-gputype": "A100,H100"},
        spec={
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "affinity": {"nodeAffinity": {REQUIRED: required}},
        },
    )


def priority_classes():
    for name, value in PRIORITIES.items():
        yield (
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            {"metadata": {"name": name}, "value": value},
        )


def with_rule(manifest, rule, app):
    """`app` names the replicas that the rule is about."""
    selector = {"labelSelector": {"matchLabels": {"app": app}}}
    name = manifest["metadata"]["name"]
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    spec = {
        "claim": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]},
        "spread": {"topologySpreadConstraints": [spread | selector]},
        "apart": {
            "affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME} | selector]}}
        },
        "disk": {"volumes": [{"name": "data", "gcePersistentDisk": {"pdName": name}}]},
        "none": {},
    }[rule]
    metadata = manifest["metadata"] | {"labels": {"app": app}}
    return manifest | {"metadata": metadata, "spec": manifest["spec"] | spec}


def production_pod(rng, number, make=mixed_pod):
    """With a priority, and in turn a bound claim, zone spread, host anti-affinity or no rule."""
    rule, app = ("claim", "spread", "apart", "none")[number % 4], number // (4 * REPLICAS)
    made = with_rule(make(rng, f"p{number}"), rule, f"{rule}-{app}")
    made["spec"]["priorityClassName"] = ("batch", "service")[app % 2]
    return made


def storage(rng, node_names, manifests):
    """Paths and objects: an attach limit for each node, and a zonal volume for each claim."""
    for name in node_names:
        driver = {"name": _DRIVER, "nodeID": name, "allocatable": {"count": 25}}
        yield (
            "/apis/storage.k8s.io/v1/csinodes",
            {"metadata": {"name": name}, "spec": {"drivers": [driver]}},
        )
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
    for manifest in manifests:
        if any("persistentVolumeClaim" in one for one in manifest["spec"].get("volumes", ())):
            name = manifest["metadata"]["name"]
            zone = {"key": "zone", "operator": "In", "values": [rng.choice(ZONES)]}
            volume = modes | {"capacity": size, "csi": {"driver": _DRIVER, "volumeHandle": name}}
            volume["nodeAffinity"] = {
                "required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}
            }
            yield "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume}
            claim = modes | {"resources": {"requests": size}, "volumeName": name}
            bound = {
                "name": name,
                "namespace": "default",
                "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
            }
            yield (
                "/api/v1/namespaces/default/persistentvolumeclaims",
                {"metadata": bound, "spec": claim},
            )
