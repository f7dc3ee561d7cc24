"""How large a pod may be. Beyond this, reading it would keep the allocator from all other pods."""

from collections.abc import Iterator

from gpubus.kube.objects import LabelSelector, Pod, Requirement
from gpubus.pods.preferences import AVOID_TYPE, USE_TYPE
from gpubus.pods.resource_names import RefusedError

MAX_POD_BYTES = 2**20
_MAX_CONTAINERS = 128
_MAX_RESOURCES = 1024
_MAX_POD_TERMS = 32
_MAX_REQUIREMENTS = 1024
_MAX_VALUES = 20_000
_MAX_VOLUMES = 512
_MAX_MODEL_CHARACTERS = 512


def check_size(pod: Pod) -> None:
    for what, found, most in _sizes(pod):
        if found > most:
            raise RefusedError("too_large", f"the pod has {found} {what}; use at most {most}")


def _sizes(pod: Pod) -> Iterator[tuple[str, int, int]]:
    """The cheapest to count come first."""
    spec, containers = pod.spec, pod.all_containers
    yield "containers", len(containers), _MAX_CONTAINERS
    yield "volumes", len(spec.volumes), _MAX_VOLUMES
    yield "tolerations", len(spec.tolerations), _MAX_REQUIREMENTS
    resources = sum(len(one.resources.limits) + len(one.resources.requests) for one in containers)
    yield "requests and limits", resources, _MAX_RESOURCES
    annotations = pod.metadata.annotations
    models = sum(len(annotations.get(key, "")) for key in (USE_TYPE, AVOID_TYPE))
    yield "characters in its lists of models", models, _MAX_MODEL_CHARACTERS
    uuids = sum(text.count(",") + 1 for key, text in annotations.items() if key.endswith("uuid"))
    yield "UUIDs in its lists", uuids, _MAX_REQUIREMENTS
    yield "ports", sum(len(one.ports) for one in containers), _MAX_VALUES
    nodes, selectors = spec.affinity.node_affinity, list[LabelSelector | None]()
    selectors += (one.label_selector for one in spec.topology_spread_constraints)
    terms = len(selectors)
    for affinity in (spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity):
        for term in (*affinity.required, *(one.pod_affinity_term for one in affinity.preferred)):
            selectors += (term.label_selector, term.namespace_selector)
            terms += 1
    yield "pod affinity terms and spread constraints", terms, _MAX_POD_TERMS
    node_terms = [one.preference for one in nodes.preferred]
    node_terms += nodes.required.node_selector_terms if nodes.required else ()
    rules: list[Requirement] = [r for t in node_terms for r in t.match_expressions + t.match_fields]
    rules += (rule for one in selectors if one for rule in one.match_expressions)
    exact = len(spec.node_selector) + sum(len(one.match_labels) for one in selectors if one)
    yield "requirements in its selectors", exact + len(rules) + len(node_terms), _MAX_REQUIREMENTS
    yield "values in its selectors", sum(len(rule.values) for rule in rules), _MAX_VALUES
