"""What a pod's spec says about other pods: affinity, spread and host ports."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from gpubus.kube.objects import Metadata, Pod, PodAffinityTerm, Requirement, SpreadConstraint
from gpubus.pods.demand import roles
from gpubus_allocator.ledger.selectors import (
    Namespaces,
    PodSelector,
    Rules,
    in_namespace,
    rules_of,
)

ANY_ADDRESS = "0.0.0.0"


class Term(Struct, frozen=True, gc=False):
    selector: PodSelector
    topology_key: str
    weight: int = 0  # of a preference; below 0 it repels


class Spread(Struct, frozen=True, kw_only=True, gc=False):
    selector: PodSelector
    topology_key: str
    max_skew: int
    min_domains: int
    honours_affinity: bool
    honours_taints: bool


class HostPort(NamedTuple):
    protocol: str
    number: int
    address: str

    def clashes_with(self, other: "HostPort") -> bool:
        addresses = {self.address, other.address}
        return self[:2] == other[:2] and (len(addresses) == 1 or ANY_ADDRESS in addresses)


class PodRules(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    affinity: tuple[Term, ...] = ()
    anti_affinity: tuple[Term, ...] = ()
    preferred: tuple[Term, ...] = ()
    spread: tuple[Spread, ...] = ()
    preferred_spread: tuple[Spread, ...] = ()
    ports: tuple[HostPort, ...] = ()

    @property
    def required_selectors(self) -> list[PodSelector]:
        """The pods whose coming or going may decide whether this one fits."""
        terms = self.affinity + self.anti_affinity
        return [term.selector for term in terms] + [rule.selector for rule in self.spread]


NO_RULES = PodRules()


def read_rules(pod: Pod) -> PodRules:
    near, apart = pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity
    spread, ports = pod.spec.topology_spread_constraints, tuple(_host_ports(pod))
    if not (near.required or near.preferred or apart.required or apart.preferred or spread):
        return PodRules(ports=ports) if ports else NO_RULES
    own = pod.metadata
    return PodRules(
        affinity=tuple(_term(term, own) for term in near.required),
        anti_affinity=tuple(_term(term, own) for term in apart.required),
        preferred=tuple(
            _term(one.pod_affinity_term, own, sign * one.weight)
            for sign, terms in ((1, near.preferred), (-1, apart.preferred))
            for one in terms
        ),
        spread=_spread(spread, own, "DoNotSchedule"),
        preferred_spread=_spread(spread, own, "ScheduleAnyway"),
        ports=ports,
    )


def _term(term: PodAffinityTerm, own: Metadata, weight: int = 0) -> Term:
    rules = rules_of(term.label_selector)
    rules = _with_own_labels(rules, own, "In", term.match_label_keys)
    rules = _with_own_labels(rules, own, "NotIn", term.mismatch_label_keys)
    if term.namespace_selector is None:
        scope = Namespaces(term.namespaces or (own.namespace,))
    else:
        scope = Namespaces(term.namespaces, rules_of(term.namespace_selector))
    return Term(PodSelector(rules, (scope,)), term.topology_key, weight)


def _spread(given: Iterable[SpreadConstraint], own: Metadata, when: str) -> tuple[Spread, ...]:
    return tuple(
        Spread(
            selector=in_namespace(
                own.namespace,
                _with_own_labels(rules_of(one.label_selector), own, "In", one.match_label_keys),
            ),
            topology_key=one.topology_key,
            max_skew=one.max_skew,
            min_domains=one.min_domains or 1,
            honours_affinity=one.node_affinity_policy != "Ignore",
            honours_taints=one.node_taints_policy == "Honor",
        )
        for one in given
        if one.when_unsatisfiable == when
    )


def _with_own_labels(rules: Rules, own: Metadata, operator: str, keys: Iterable[str]) -> Rules:
    """The API server does this too, but a manifest in a file has not been through it."""
    for key in keys:
        if key in own.labels:
            rule = Requirement(key=key, operator=operator, values=(own.labels[key],))
            rules += () if rule in rules else (rule,)
    return rules


def _host_ports(pod: Pod) -> Iterator[HostPort]:
    """An ordinary init container's ports are not kept for it."""
    for container, role in roles(pod):
        for port in container.ports if role != "init" else ():
            number = port.host_port or port.container_port * pod.spec.host_network
            if number > 0:
                yield HostPort(port.protocol or "TCP", number, port.host_ip or ANY_ADDRESS)
