"""Tells a failure of the fleet, such as a bad driver, from that of a few cards or one node."""

from gpubus_allocator.ledger.ledger import Ledger

# One node and two further cards are an ordinary day, even where they are much of a small fleet.
_FLOOR_GPUS = 2


class Breaker:
    """Open while so many GPUs have failed that acting on each would do more harm than good."""

    def __init__(self, ledger: Ledger, percent: float) -> None:
        self._nodes = ledger.nodes
        self._percent = percent
        self._failed: dict[str, int] = {}  # GPUs, for each node that has any

    def update(self, name: str) -> None:
        node = self._nodes.get(name)
        groups = node.health.groups if node and node.health else ()
        failed = {one.gpu for one in groups if one.is_fault}
        self._failed.pop(name, None)
        if failed:
            self._failed[name] = len(failed)

    def why_open(self) -> str | None:
        counts = [count for name, count in self._failed.items() if self._nodes[name].facts]
        failed = sum(counts)
        if failed - max(counts, default=0) <= _FLOOR_GPUS:
            return None
        summaries = (node.health for node in self._nodes.values() if node.facts)
        total = sum(len({group.gpu for group in one.groups}) for one in summaries if one)
        if failed <= total * self._percent / 100:
            return None
        return f"{failed} of {total} GPUs have failed, more than {self._percent:g}%"
