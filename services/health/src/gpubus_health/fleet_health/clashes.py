"""Two agents that use one node name, and two nodes that report one GPU. No I/O.

Either is a clash only while both sides are heard to run, so a restart or a moved card is none.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations

from msgspec.structs import replace

from gpubus.protocol.agent import Event
from gpubus_health.gpu_state import GpuState, UnknownCause
from gpubus_health.transitions import Step

NAME_CLASH = UnknownCause(
    "name_clash", "Two agents use this node's name. Stop one, or give it another --node."
)
_OTHER_NODES_REMEMBERED = 4


def uuid_clash(nodes: Iterable[str]) -> UnknownCause:
    names = " and ".join(sorted(nodes))
    return UnknownCause("uuid_clash", f"The nodes {names} report this same UUID. Stop one agent.")


@dataclass(slots=True)
class Session:
    """One run of an agent on one connection. Times are seconds in which the bus worked."""

    journal: str
    hello_at: float
    heard_at: float


def overlap(sessions: Iterable[Session], seconds: float) -> bool:
    """Whether two were both heard that long after both had begun: no late message explains that."""
    return any(
        min(one.heard_at, other.heard_at) >= max(one.hello_at, other.hello_at) + seconds
        for one, other in combinations(sessions, 2)
    )


def step_from_any_node(
    before: GpuState, event: Event, in_clash: bool, step: Callable[[GpuState, Event], Step]
) -> Step:
    """Judges with `step`, keeping track of the other nodes that report the GPU and their faults."""
    if event.node in before.other_nodes and event.card is None:
        if event.kind in ("gone", "check"):
            before = replace(before, other_nodes=_without(before.other_nodes, event.node))
        elif event.kind != "reset" and before.node:
            # Its boot and its log are not those that the record follows.
            source = "driver" if event.source == "kernel_log" else event.source
            event = replace(
                event, node=before.node, boot=before.boot, source=source, log_position=-1
            )
    after, change = step(before, event)
    if after.node not in (None, before.node):
        after = replace(after, other_nodes=_other_nodes(before, event.node))
    if in_clash and event.kind != "clear":
        # These may be two cards, and a reset of one does not mend the other.
        new = (f for f in after.faults if replace(f, outlived=False) not in before.faults)
        after = replace(after, faults=tuple(dict.fromkeys((*before.faults, *new))))
    return after, change


def hand_over(state: GpuState, node: str) -> GpuState:
    """Gives the GPU to another node that reports it. Its faults stay open."""
    return replace(
        state,
        revision=state.revision + 1,
        node=node,
        boot=state.other_nodes[node],
        log_read=-1,
        log_floor=-1,
        other_nodes=_other_nodes(state, node),
    )


def _other_nodes(state: GpuState, new_node: str) -> dict[str, str]:
    others = _without(state.other_nodes, new_node)
    if state.node and not state.lost:
        others[state.node] = state.boot
    return dict(list(others.items())[-_OTHER_NODES_REMEMBERED:])


def _without(boots: dict[str, str], node: str) -> dict[str, str]:
    return {name: boot for name, boot in boots.items() if name != node}
