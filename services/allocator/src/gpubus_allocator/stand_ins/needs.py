"""What a pending stand-in asks for, and where. No I/O."""

from collections.abc import Iterable
from itertools import islice, product

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpubus.kube.objects import (
    NodeSelector,
    NodeSelectorTerm,
    PodAffinityTerm,
    Requirement,
    Toleration,
)
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.pod_rules import HostPort
from gpubus_allocator.stand_ins.machines import INSTANCE_TYPE

_MOST_TERMS = 32


class Where(Struct, frozen=True, kw_only=True):
    """The rules of a waiting pod that a new node must meet."""

    node_selector: tuple[tuple[str, str], ...] = ()
    node_affinity: NodeSelector | None = None
    tolerations: tuple[Toleration, ...] = ()
    ports: tuple[HostPort, ...] = ()
    anti_affinity: tuple[bytes, ...] = ()  # PodAffinityTerms as JSON, which can be hashed
    apart_by: tuple[str, ...] = ()  # labels of which no two such pods may have the same value

    @property
    def one_per_node(self) -> bool:
        return bool(self.ports or self.apart_by)


class Need(Struct, frozen=True, kw_only=True):
    """Whole cards for some waiting shares, with all else that these pods ask for."""

    cards: int
    demand: tuple[tuple[str, int], ...]
    where: Where
    priority_class: str


def where_for(ledger: Ledger, candidate: Candidate, unfit_types: Iterable[str]) -> Where:
    """Without `unfit_types`, a free card that is too small would seem to do."""
    pod, labels = candidate.pod, ledger.pod_index.namespaces
    volumes = filter(None, map(ledger.volumes.bound_volume, pod.volumes.claims))
    selectors = [candidate.node_affinity.required]
    selectors += [volume.spec.node_affinity.required for volume in volumes]
    if values := tuple(sorted(unfit_types)):
        rule = Requirement(key=INSTANCE_TYPE, operator="NotIn", values=values)
        selectors.append(
            NodeSelector(node_selector_terms=(NodeSelectorTerm(match_expressions=(rule,)),))
        )
    namespace = pod.scope.namespace
    repelled = candidate.source.spec.affinity.pod_anti_affinity.required
    return Where(
        node_selector=tuple(sorted(candidate.node_selector.items())),
        node_affinity=_all_of([one for one in selectors if one]),
        tolerations=candidate.tolerations,
        ports=pod.rules.ports,
        anti_affinity=tuple(msgspec.json.encode(_explicit(term, namespace)) for term in repelled),
        apart_by=tuple(
            term.topology_key
            for term in pod.rules.anti_affinity
            if term.selector.matches(namespace, pod.labels, labels)
        ),
    )


def _explicit(term: PodAffinityTerm, namespace: str) -> PodAffinityTerm:
    """As a pod of any namespace would say it. The label keys are in the selector already."""
    own = (namespace,) if term.namespace_selector is None else ()
    return replace(
        term, namespaces=term.namespaces or own, match_label_keys=(), mismatch_label_keys=()
    )


def _all_of(selectors: list[NodeSelector]) -> NodeSelector | None:
    """A selector's terms are alternatives, so each of one is joined with each of the others."""
    if not selectors:
        return None
    choices = [
        [term for term in one.node_selector_terms if term != NodeSelectorTerm()]
        for one in selectors
    ]
    terms = (
        NodeSelectorTerm(
            match_expressions=tuple(rule for term in some for rule in term.match_expressions),
            match_fields=tuple(rule for term in some for rule in term.match_fields),
        )
        for some in islice(product(*choices), _MOST_TERMS)
    )
    return NodeSelector(node_selector_terms=tuple(terms) or (NodeSelectorTerm(),))
