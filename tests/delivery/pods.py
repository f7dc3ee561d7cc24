"""Pods whose containers print what they see."""

import json
from dataclasses import dataclass

from tests.rig.node import IMAGE

ANNOTATION = "gpubus.dev/devices"
_REPORT = (
    "env; for path in /dev/nvidia* /dev/nvidia-caps/* /dev/dri/* /dev/davinci*; do"
    " [ -c $path ] && echo node $path; done; {extra}; echo end"
)
_STAY = "; trap 'exit 0' TERM; sleep 86400 & wait"


@dataclass
class Seen:
    env: dict
    nodes: set
    lines: list

    @classmethod
    def parse(cls, lines):
        env = dict(line.split("=", 1) for line in lines if "=" in line)
        nodes = {line.removeprefix("node ") for line in lines if line.startswith("node ")}
        return cls(env, nodes, lines)

    @property
    def devices(self):
        return self.env["GPUBUS_DEVICES"].split(",") if "GPUBUS_DEVICES" in self.env else []


def gpu(count=1, memory=None, cores=None):
    """As admission would store it."""
    token = "gpubus.dev/share" if memory or cores not in (None, 100) else "nvidia.com/gpu"
    limits = {token: count, "nvidia.com/gpumem": memory, "nvidia.com/gpucores": cores}
    return {name: amount for name, amount in limits.items() if amount is not None}


def container(name, limits=None, *, extra=":", stays=True, **fields):
    """`extra` is a shell command whose output joins the report."""
    script = _REPORT.format(extra=extra) + (_STAY if stays else "")
    resources = {"limits": limits or {}} | fields.pop("resources", {})
    base = {"name": name, "image": IMAGE, "command": ["sh", "-c", script], "resources": resources}
    return base | fields


def init(name, limits=None):
    return container(name, limits, stays=False)


def sidecar(name, limits=None):
    return container(name, limits, restartPolicy="Always")


def pod(name, *containers, inits=(), annotations=None, **spec):
    defaults = {
        "schedulerName": "gpubus",
        "terminationGracePeriodSeconds": 1,
        "hostNetwork": True,  # the node's own, which saves setting one up for each pod
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": defaults
        | {"initContainers": inits, "containers": containers, "dnsPolicy": "Default"}
        | spec,
    }


def simple(name, limits=None, **spec):
    return pod(name, container("app", limits), **spec)


def mixed_pods(count, *, devices=True, prefix="pod", **spec):
    """Pods of four shapes. Every GPU container asks for another amount of memory."""
    sizes = iter(range(1000, 100_000, 7))

    def part(cards=1):
        return gpu(cards, next(sizes), 2) if devices else None

    shapes = [
        lambda: ([], [container("app", part())]),
        lambda: ([init("plain"), init("warm", part())], [container("app", part())]),
        lambda: ([sidecar("side", part())], [container("plain"), container("app", part())]),
        lambda: ([], [container("one", part()), container("two", part(2))]),
    ]
    made = (shapes[n % len(shapes)]() for n in range(count))
    return [
        pod(f"{prefix}-{n}", *apps, inits=inits, **spec) for n, (inits, apps) in enumerate(made)
    ]


def container_names(pod):
    return [c["name"] for c in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])]


def assigned(pod):
    """The annotation's devices by container."""
    return json.loads(pod["metadata"]["annotations"][ANNOTATION])["containers"]


def share(device, memory_mib, cores=0, **fields):
    """One entry of the annotation."""
    card = device.partition("::")[0]
    return {"gpu": card, "device": device, "memory_mib": memory_mib, "cores": cores} | fields
