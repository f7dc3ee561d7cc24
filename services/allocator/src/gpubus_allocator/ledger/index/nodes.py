"""Kubernetes' rules for nodes, answered for all nodes at once."""

import re
from collections.abc import Collection, Iterable, Mapping

from gpubus.kube.objects import NodeSelector, NodeSelectorTerm, NodeTaint, Requirement, Toleration
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import Column, Tags, union
from gpubus_allocator.ledger.node import NodeState

CORDON = NodeTaint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_FULLNESS_STEPS = 1000


class NodeIndex:
    """All nodes, by name, label, taint and free resources."""

    def __init__(self) -> None:
        self.flags: Tags[str] = Tags()
        self.fullness = Column()
        self._names: Tags[str] = Tags()
        self.known = 0  # the nodes that have a Node object, or stand for one
        self._domains: dict[str, dict[str, int]] = {}  # by label, then by value
        self._labels: dict[int, Mapping[str, str]] = {}  # as they were indexed
        self._label_keys: Tags[str] = Tags()
        self._taints: Tags[NodeTaint] = Tags()
        self._listing: Tags[str] = Tags()
        self._free: dict[str, Column] = {}
        self._total: dict[str, Column] = {}
        self._attach_limited: Tags[str] = Tags()  # by CSI driver
        self._free_attachments: dict[str, Column] = {}

    def describe(self, node: NodeState) -> None:
        """Indexes what only a change of the Node alters."""
        position, facts = node.position, node.facts
        self._names.set(position, (node.name,) if facts else ())
        self.known = self.known & ~node.bit | self._names[node.name]
        self._relabel(node, facts.labels if facts else {})
        self._label_keys.set(position, tuple(facts.labels) if facts else ())
        self._taints.set(position, facts.taints if facts else ())
        self._listing.set(position, tuple(facts.allocatable) if facts else ())
        for name, total in facts.allocatable.items() if facts else ():
            if name not in self._total:
                self._total[name], self._free[name] = Column(), Column()
            self._total[name].set(position, total)

    def _relabel(self, node: NodeState, labels: Mapping[str, str]) -> None:
        before, self._labels[node.position] = self._labels.get(node.position, {}), labels
        for key, value in before.items() ^ labels.items():
            domains = self._domains.setdefault(key, {})
            if mask := domains.pop(value, 0) ^ node.bit:
                domains[value] = mask
            elif not domains:
                del self._domains[key]

    def update(self, node: NodeState) -> None:
        position, facts, inventory = node.position, node.facts, node.inventory
        flags = []
        if facts and inventory:
            flags.append("dra" if inventory.delivery.mode == "dra" else "managed")
            if inventory.delivery.serving and not node.paused:
                flags.append("serving")
        if facts:
            if facts.cordoned:
                flags.append("cordoned")
            if node.unreadable:
                flags.append("unreadable")
            for name, total in facts.allocatable.items():
                self._free[name].set(position, total - node.used.get(name, 0))
            for name in node.tokens:
                if (free := node.free(name)) is not None:
                    self._free[name].set(position, free)
            self.fullness.set(position, _fullness(node))
        self.flags.set(position, tuple(flags))

    def set_attachments(self, node: NodeState, free: Mapping[str, int]) -> None:
        self._attach_limited.set(node.position, tuple(free))
        for driver, disks in free.items():
            self._free_attachments.setdefault(driver, Column()).set(node.position, disks)

    def with_attachments(self, driver: str, disks: int, among: int) -> int:
        """The nodes that can attach that many more of the driver's disks."""
        limited = among & self._attach_limited[driver]
        return among ^ limited | (
            limited and self._free_attachments[driver].at_least(disks, limited)
        )

    def named(self, name: str) -> int:
        return self._names[name]

    def all_named(self, names: Collection[str]) -> int:
        masks = self._names.masks
        if 2 * len(names) < len(masks):
            return union(map(self.named, names))
        # kube-scheduler mostly names nearly every node, so those it leaves out are fewer.
        return self.known ^ union(masks[name] for name in masks.keys() - names)

    def having(self, key: str) -> int:
        return self._label_keys[key]

    def domains(self, key: str) -> Mapping[str, int]:
        """The nodes that have each value of a label."""
        return self._domains.get(key, {})

    def labelled(self, key: str, values: Iterable[str]) -> int:
        domains = self.domains(key)
        return union(domains.get(value, 0) for value in values)

    def is_per_node(self, key: str) -> bool:
        """Whether no two nodes share a value, as with the hostname."""
        return len(self.domains(key)) == self._label_keys[key].bit_count()

    def count_domains(self, key: str, nodes: int) -> int:
        if self.is_per_node(key):
            return (nodes & self._label_keys[key]).bit_count()
        return sum(bool(domain & nodes) for domain in self.domains(key).values())

    def around(self, key: str, nodes: int) -> int:
        """All nodes that share their value of a label with one of these."""
        if not nodes or self.is_per_node(key):
            return nodes & self._label_keys[key]
        return union(domain for domain in self.domains(key).values() if domain & nodes)

    def cordoned_for(self, candidate: Candidate) -> int:
        cordoned = self.flags["cordoned"]
        return 0 if not cordoned or _tolerated(CORDON, candidate.tolerations) else cordoned

    def tainted_for(self, candidate: Candidate, effects: tuple[str, ...]) -> list[int]:
        """The nodes of each taint that the pod does not tolerate."""
        return [
            mask
            for taint, mask in self._taints.masks.items()
            if taint.effect in effects and not _tolerated(taint, candidate.tolerations)
        ]

    def repelling(self, candidate: Candidate) -> int:
        return union(self.tainted_for(candidate, ("NoSchedule", "NoExecute")))

    def selected_by(self, candidate: Candidate, among: int) -> int:
        for key, value in candidate.node_selector.items():
            among &= self.domains(key).get(value, 0)
        required = candidate.node_affinity.required
        return among if required is None else self.matching(required, among)

    def matching(self, selector: NodeSelector, among: int) -> int:
        return union(self.matching_term(term, among) for term in selector.node_selector_terms)

    def with_room(
        self, resource: str, amount: int, among: int, *, optional: bool, if_empty: bool = False
    ) -> int:
        """An `optional` resource is unlimited on a node that does not list it."""
        listing = among & self._listing[resource]
        columns = self._total if if_empty else self._free
        passing = columns[resource].at_least(amount, listing) if listing else 0
        return passing | among ^ listing if optional else passing

    def matching_term(self, term: NodeSelectorTerm, among: int) -> int:
        if not term.match_expressions and not term.match_fields:
            return 0
        for rule in term.match_expressions:
            among &= self._expression(rule)
        for rule in term.match_fields:  # only metadata.name is valid here
            named = union(map(self.named, rule.values))
            among &= named if rule.operator == "In" else ~named
        return among

    def _expression(self, rule: Requirement) -> int:
        if rule.operator in ("Exists", "DoesNotExist"):
            found = self._label_keys[rule.key]
            return found if rule.operator == "Exists" else ~found
        if rule.operator in ("In", "NotIn"):
            found = self.labelled(rule.key, rule.values)
            return found if rule.operator == "In" else ~found
        if len(rule.values) != 1 or not _INTEGER.fullmatch(rule.values[0]):
            return 0
        sign = 1 if rule.operator == "Gt" else -1
        return union(
            mask
            for value, mask in self.domains(rule.key).items()
            if _INTEGER.fullmatch(value) and sign * (int(value) - int(rule.values[0])) > 0
        )


def _tolerated(taint: NodeTaint, tolerations: tuple[Toleration, ...]) -> bool:
    return any(
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
        for toleration in tolerations
    )


def _fullness(node: NodeState) -> int:
    """The shares of slots, cores and memory in use, added up."""
    slots = cores = memory_mib = free_slots = free_cores = free_mib = 0
    for card in node.cards:
        slots += len(card.devices)
        cores += card.cores
        memory_mib += card.memory_mib
        free_slots += card.free_slots
        free_cores += card.free_cores
        free_mib += card.free_mib
    used = (
        (slots - free_slots) / (slots or 1)
        + (cores - free_cores) / (cores or 1)
        + (memory_mib - free_mib) / (memory_mib or 1)
    )
    return int(_FULLNESS_STEPS * used)
