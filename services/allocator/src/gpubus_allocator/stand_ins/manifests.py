"""Stand-ins as they are sent to the API server. No I/O."""

from collections import Counter
from hashlib import sha256
from typing import Any

import msgspec

from gpubus.kube.objects import Object, Pod
from gpubus.pods.resource_names import STAND_IN_LABEL
from gpubus_allocator.admission.refusals import OPT_OUT_LABEL
from gpubus_allocator.stand_ins.needs import Need

TEMPLATE = "gpubus-stand-in"
ON_CARD, PENDING = "card", "room"  # values of STAND_IN_LABEL

_NO_SCHEDULER = "gpubus-stand-in"
_APART_LABEL = "gpubus.dev/stand-in-group"

Manifest = dict[str, Any]


class PodTemplate(Object, frozen=True):
    """The chart's. It owns the stand-ins, so they go when gpubus is uninstalled."""

    template: dict[str, Any] = {}


def is_stand_in(pod: Pod, namespace: str) -> bool:
    own = pod.metadata
    return own.namespace == namespace and STAND_IN_LABEL in own.labels


def card_stand_in_names(node: str, count: int) -> set[str]:
    """A stand-in names no card, so shares can come and go without a write."""
    return {f"gpubus-{ON_CARD}-{_digest(node)}-{number}" for number in range(count)}


def pending_names(needs: Counter[Need]) -> dict[str, Need]:
    """A name lasts while some pods have that need. Autoscalers wait for a pod to age."""
    return {
        f"gpubus-{PENDING}-{digest}-{number}": need
        for need, count in needs.items()
        for digest in [_digest(need)]
        for number in range(count)
    }


def card_stand_in(template: PodTemplate, name: str, node: str, gpu_resource: str) -> Manifest:
    pod = _from_template(template, name, ON_CARD, {gpu_resource: "1"})
    pod["spec"] |= {"nodeName": node, "tolerations": [{"operator": "Exists"}]}
    return pod


def pending(template: PodTemplate, name: str, need: Need, gpu_resource: str) -> Manifest:
    where = need.where
    amounts = {key: f"{amount}m" if key == "cpu" else str(amount) for key, amount in need.demand}
    pod = _from_template(template, name, PENDING, amounts | {gpu_resource: str(need.cards)})
    repelled = [msgspec.json.decode(term) for term in where.anti_affinity]
    if where.apart_by:
        pod["metadata"]["labels"] |= (group := {_APART_LABEL: _digest(where)})
        selector = {"labelSelector": {"matchLabels": group}}
        repelled += [selector | {"topologyKey": label} for label in where.apart_by]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity: Manifest = {"podAntiAffinity": {required: repelled}} if repelled else {}
    if where.node_affinity:
        affinity["nodeAffinity"] = {required: msgspec.to_builtins(where.node_affinity)}
    pod["spec"] |= {
        "schedulerName": _NO_SCHEDULER,
        "priorityClassName": need.priority_class,
        "nodeSelector": dict(where.node_selector),
        "tolerations": msgspec.to_builtins(where.tolerations),
        "affinity": affinity,
    }
    pod["spec"]["containers"][0]["ports"] = [
        {"protocol": protocol, "containerPort": number, "hostPort": number, "hostIP": address}
        for protocol, number, address in where.ports
    ]
    return pod


def _from_template(template: PodTemplate, name: str, job: str, limits: dict[str, str]) -> Manifest:
    metadata, spec = template.template.get("metadata", {}), template.template["spec"]
    first, *others = spec["containers"]
    resources = first.get("resources", {})
    resources = {side: resources.get(side, {}) | limits for side in ("requests", "limits")}
    labels = metadata.get("labels", {}) | {STAND_IN_LABEL: job, OPT_OUT_LABEL: "ignore"}
    # `kubectl drain` refuses to evict a pod that has no controller.
    owner = {"apiVersion": "v1", "kind": "PodTemplate", "name": TEMPLATE, "controller": True}
    owners = [owner | {"uid": template.metadata.uid}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"name": name, "labels": labels, "ownerReferences": owners},
        "spec": spec | {"containers": [first | {"resources": resources}, *others]},
    }


def _digest(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()[:12]
