"""What the leader knows of one node, beyond its GPUs' records."""

from dataclasses import dataclass, field
from datetime import datetime

from gpubus_health.fleet_health.clashes import Session
from gpubus_health.gpu_state import GpuState
from gpubus_health.verdicts import Groups


@dataclass(slots=True)
class NodeState:
    """Its agent's session, how long it has been silent, and what was published of it."""

    session: str | None = None  # None until its agent has said hello
    journal: str = ""
    awaited: dict[str, int] = field(default_factory=dict)  # by GPU, the `seq` that catches up
    silent_seconds: float = 0
    silent_since: datetime | None = None  # when this process last found it silent
    sessions: dict[str, Session] = field(default_factory=dict)  # all that were heard lately
    name_clash: bool = False
    has_unnamed: bool = False  # GPUs that the agent's hello did not name, and it must be asked of
    gpus: set[str] = field(default_factory=set)
    published: dict[str, Groups] = field(default_factory=dict)
    # Where a crash came between a summary and its device messages: what those last said.
    half_published: dict[str, Groups] = field(default_factory=dict)

    def takes_events_of(self, journal: str) -> bool:
        if self.name_clash and any(one.journal == journal for one in self.sessions.values()):
            return self.session is not None
        return self.session is not None and self.journal == journal

    def caught_up(self, record: GpuState) -> bool:
        # A card that the agent's journal has never named may no longer be there.
        judged = record.judged.get(self.journal, 0)
        checked = record.reading is not None or record.unmonitored is not None
        return checked and judged >= self.awaited.get(record.gpu, 1)

    def only_silent_before(self, time: datetime) -> bool:
        """Whether it fell silent before then, and nothing else is wrong with it."""
        groups = [group for groups in self.published.values() for group in groups]
        if groups:
            return all(g.reason == "agent_silent" and g.time < time for g in groups)
        return not self.gpus and self.silent_since is not None and self.silent_since < time


def by_gpu(groups: Groups) -> dict[str, Groups]:
    found: dict[str, Groups] = {}
    for group in groups:
        found[group.gpu] = (*found.get(group.gpu, ()), group)
    return found
