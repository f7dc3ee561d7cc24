"""What has happened, since the queue last looked, that could let a waiting pod in."""

from msgspec import Struct

from gpubus_allocator.ledger.entries import PodFacts

_MOST_NOTED = 2000


class Openings(Struct):
    released: int = 0  # nodes on which a booking or a reservation ended
    changed: int = 0  # nodes whose description, cards or health changed
    namespaces: set[str] = set()  # where quota was given back
    pods: list[PodFacts] = []  # that came or went, which others' affinity or spread may care about
    claims: set[str] = set()  # that changed, or that a pod has stopped using
    budgets: bool = False  # a disruption budget allows more
    anywhere: bool = False

    def __bool__(self) -> bool:
        nodes = self.released or self.changed or self.anywhere
        return bool(nodes or self.pods or self.namespaces or self.claims or self.budgets)

    def note_pod(self, pod: PodFacts) -> None:
        if len(self.pods) < _MOST_NOTED:
            self.pods.append(pod)
        else:  # as on a standby, where nobody looks
            self.anywhere = True

    def note_claim(self, claim: str) -> None:
        if len(self.claims) < _MOST_NOTED:
            self.claims.add(claim)
        else:
            self.anywhere = True
