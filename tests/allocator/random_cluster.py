"""Seeded random nodes, volumes and pods that use every rule which the core knows."""

from tests.allocator.builders import container, pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
NODES = [f"n{number}" for number in range(24)]
NAMESPACES = ["default", "default", "other"]
LABELS = {ZONE: ["a", "b", "c"], "size": ["1", "5", "10", "big"], "ssd": ["", "yes"]}
POD_LABELS = {"app": ["web", "db"], "version": ["1", "2"]}
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
ADDRESSES = ["0.0.0.0", "127.0.0.1", "127.0.0.2"]
DRIVERS = ["a.csi.io", "b.csi.io"]
CLAIMS = [f"claim-{number}" for number in range(14)]
# kube-scheduler minds a nominated pod only on its own node, and we in its whole domain.
NOT_A_NOMINEE = {"key": "nominee", "operator": "DoesNotExist"}


def some(rng, options, chance):
    return {key: rng.choice(values) for key, values in options.items() if rng.random() < chance}


def several(rng, make, chance):
    return [make(rng) for _ in range(rng.choice([1, 1, 2]) * (rng.random() < chance))]


def create_nodes(cluster, rng):
    for name in NODES:
        taints = [
            {"key": key, "value": value, "effect": rng.choice(EFFECTS)}
            for key, value in some(rng, {"t": ["", "x"], "u": ["y"]}, 0.2).items()
        ]
        room = {"cpu": rng.choice([6, 12]), "memory": "16Gi", "pods": rng.choice([2, 20, 20, 20])}
        room |= some(rng, {"a.io/nic": [0, 1, 2], "ephemeral-storage": ["1Gi"]}, 0.7)
        cluster.create_node(name, allocatable=room, labels=some(rng, LABELS, 0.85), taints=taints)
        if rng.random() < 0.1:
            cluster.patch("Node", name, {"spec": {"unschedulable": True}})
        drivers = [
            {"name": driver, "nodeID": name, "allocatable": {"count": count}}
            for driver, count in some(rng, dict.fromkeys(DRIVERS, (1, 2)), 0.7).items()
        ]
        cluster.create(storage("CSINode", name, spec={"drivers": drivers}))


def storage(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}} | fields


def create_volumes(cluster, rng):
    for namespace in sorted(set(NAMESPACES)):
        for claim in CLAIMS[:-1]:  # The last does not exist.
            name, driver, size = f"{namespace}-{claim}", rng.choice(DRIVERS), {"storage": "1Gi"}
            modes = [rng.choice(["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"])]
            spec = {"capacity": size, "accessModes": modes}
            spec["csi"] = {"driver": driver, "volumeHandle": name}
            if rng.random() < 0.3:
                terms = [{"matchExpressions": [node_requirement(rng)]}]
                spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
            labels = some(rng, {ZONE: ["a", "b__c"], OLD_ZONE: ["a__b"]}, 0.2)
            metadata = {"name": name, "labels": labels}
            cluster.create({"kind": "PersistentVolume", "metadata": metadata, "spec": spec})
            bound = {"pv.kubernetes.io/bind-completed": "yes"} if rng.random() < 0.95 else {}
            cluster.create({
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim, "namespace": namespace, "annotations": bound},
                "spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": name},
            })  # fmt: skip
            if rng.random() < 0.3:
                where = {"attacher": driver, "nodeName": rng.choice(NODES)}
                where["source"] = {"persistentVolumeName": name}
                cluster.create(storage("VolumeAttachment", name, spec=where))


def random_pod(rng, name, *, claims=0.0, **spec):
    def sized(name, sidecar=False):
        sizes = some(rng, {"cpu": ["100m", "1", "1500m"], "memory": ["1Gi", "2G"]}, 0.6)
        sizes |= some(rng, {"a.io/nic": [1], "ephemeral-storage": ["600Mi"]}, 0.05)
        made = container(name, sizes, sidecar=sidecar)
        if ports and rng.random() < 0.15:
            port = {"containerPort": 1, "hostPort": ports.pop()}
            made["ports"] = [port | some(rng, {"protocol": ["UDP"], "hostIP": ADDRESSES}, 0.3)]
        return made

    ports = rng.sample([80, 81], 2)
    inits = [sized(f"i{n}", rng.random() < 0.5) for n in range(rng.randint(0, 2))]
    if rng.random() < 0.05:
        spec["resources"] = {"requests": {"cpu": "6"}}
        inits = inits[:1]
    spec["volumes"] = [
        {"name": claim, "persistentVolumeClaim": {"claimName": claim}}
        for claim in rng.sample(CLAIMS, rng.randint(1, 2) * (rng.random() < claims))
    ]
    apps = [sized(f"c{n}") for n in range(rng.randint(1, 2))]
    labels, namespace = some(rng, POD_LABELS, 0.7), rng.choice(NAMESPACES)
    return pod(name, *apps, init=inits, labels=labels, namespace=namespace, spec=spec)


def label_selector(rng):
    exact, rules = rng.choice([
        ({"app": "web"}, []),
        ({"app": "db"}, []),
        ({"app": "rare"}, []),
        ({}, [{"key": "app", "operator": "In", "values": ["web", "db"]}]),
        ({}, [{"key": "app", "operator": "NotIn", "values": ["web"]}]),
        ({}, [{"key": "app", "operator": "DoesNotExist"}]),
        ({}, [{"key": "app", "operator": "Exists"}]),
    ])  # fmt: skip
    return {"matchLabels": exact, "matchExpressions": [*rules, NOT_A_NOMINEE]}


def pod_term(rng, keys=(HOSTNAME, HOSTNAME, ZONE, "size")):
    scope = rng.choice([
        {},
        {},
        {"namespaces": ["other"]},
        {"namespaceSelector": {}},
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}},
    ])  # fmt: skip
    own = rng.choice([{}, {}, {"matchLabelKeys": ["version"]}, {"mismatchLabelKeys": ["version"]}])
    return {"topologyKey": rng.choice(keys), "labelSelector": label_selector(rng)} | scope | own


def pod_affinity(rng, chance, *, repelling_keys=(HOSTNAME, HOSTNAME, ZONE)):
    def weighed(rng):
        return {"weight": rng.choice([1, 30, 100]), "podAffinityTerm": pod_term(rng)}

    apart = several(rng, lambda rng: pod_term(rng, repelling_keys), chance)
    return {
        kind: {REQUIRED: required, PREFERRED: several(rng, weighed, chance)}
        for kind, required in (
            ("podAffinity", several(rng, pod_term, chance)),
            ("podAntiAffinity", apart),
        )
    }


def spread(rng):
    constraints = []
    for when in ("DoNotSchedule", "ScheduleAnyway"):
        for key in rng.sample([HOSTNAME, ZONE, "size"], rng.choice([0, 0, 0, 0, 1, 1, 2])):
            one = {"topologyKey": key, "whenUnsatisfiable": when, "maxSkew": rng.choice([1, 1, 2])}
            one |= some(rng, {"labelSelector": [label_selector(rng)] * 9 + [{}]}, 0.95)
            policies = dict.fromkeys(
                ["nodeAffinityPolicy", "nodeTaintsPolicy"], ("Honor", "Ignore")
            )
            one |= some(rng, policies, 0.5)
            one |= some(
                rng, {"matchLabelKeys": [["version"]]}, 0.3 * bool(one.get("labelSelector"))
            )
            one |= some(rng, {"minDomains": [2, 4]}, 0.3 * (when == "DoNotSchedule"))
            constraints.append(one)
    return constraints


def node_requirement(rng):
    key = rng.choice(list(LABELS))
    operator = rng.choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
    if operator in ("Gt", "Lt"):
        return {"key": "size", "operator": operator, "values": [rng.choice(["1", "5", "9"])]}
    values = rng.sample(LABELS[key], 2) if "In" in operator else []
    return {"key": key, "operator": operator, "values": values}


def node_term(rng):
    made = {"matchExpressions": [node_requirement(rng) for _ in range(rng.choice([0, 1, 1, 1, 2]))]}
    if rng.random() < 0.2:
        name = {"key": "metadata.name", "operator": rng.choice(["In", "NotIn"])}
        made["matchFields"] = [name | {"values": [rng.choice(NODES)]}]
    return made


def random_rules(rng):
    tolerations = [
        {"operator": "Exists"},
        {"key": "t", "operator": "Exists", "effect": rng.choice(EFFECTS)},
        {"key": "t", "value": "x"},
        {"key": "t"},
        {"key": "u", "value": "y", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
    ]

    def weighed(rng):
        return {"weight": rng.choice([1, 30, 100]), "preference": node_term(rng)}

    nodes = {PREFERRED: several(rng, weighed, 0.3)}
    if terms := several(rng, node_term, 0.3):
        nodes[REQUIRED] = {"nodeSelectorTerms": terms}
    return {
        "nodeSelector": some(rng, LABELS, 0.05),
        "tolerations": rng.sample(tolerations, rng.randint(0, 2)),
        "affinity": {"nodeAffinity": nodes} | pod_affinity(rng, 0.2),
        "topologySpreadConstraints": spread(rng),
    }
