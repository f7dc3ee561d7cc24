"""The journal on disk, and its bounds."""

from contextlib import closing

from msgspec import Raw

from gpubus.protocol.agent import Progress
from gpubus_node_agent.hardware.xid_duplicates import XidDuplicates
from gpubus_node_agent.store.event_queue import BACKLOG, WINDOW, EventQueue
from gpubus_node_agent.store.journal import Journal


def drain(queue):
    events = []
    while sent := list(queue.unsent()):
        events += sent
        for event in sent:
            queue.acknowledge(Progress(gpu=event.gpu, judged=event.seq))
    return events


async def test_events_stay_on_disk_until_judged_and_the_record_takes_their_place(tmp_path):
    with closing(Journal(tmp_path / "journal")) as journal:
        queue = EventQueue("n", journal, "boot")
        first, second = (queue.add("GPU-a", "xid", "driver", xid=xid) for xid in (13, 79))
        assert len(list(queue.unsent())) == 2
        queue.acknowledge(Progress(gpu="GPU-a", judged=first.seq, record=Raw(b'{"any": 1}')))
    with closing(Journal(tmp_path / "journal")) as journal:
        queue = EventQueue("n", journal, "boot")
        assert [(e.id, e.after) for e in queue.unsent()] == [(second.id, first.seq)]
        assert bytes(queue.progress()[0].record) == b'{"any": 1}'


async def test_a_storm_is_bounded_and_crowds_out_nothing():
    journal = Journal(None)
    queue = EventQueue("n", journal, "boot")
    for n in range(3 * BACKLOG):
        queue.add("GPU-a", "xid", "driver", xid=79 if n == 2 * BACKLOG else 13)
    quiet = queue.add("GPU-b", "xid", "driver", xid=48)

    assert len(journal.events("n")) <= WINDOW + BACKLOG + 2
    events = drain(queue)
    assert events[WINDOW].id == quiet.id
    counts = {xid: sum(e.count for e in events if e.xid == xid) for xid in (13, 79)}
    assert counts == {13: 3 * BACKLOG - 1, 79: 1}


def test_reports_pair_off_one_to_one_and_only_when_close_in_time():
    sightings, fault = XidDuplicates(), ("GPU-a", 79, None, None)
    heard = [("driver", 0), ("driver", 0), ("log", 1), ("log_words", 1), ("log", 1), ("log", 1)]
    assert [sightings.is_new(fault, *each) for each in heard] == [1, 1, 0, 0, 0, 1]
    assert sightings.is_new(fault, "driver", 60)
    assert sightings.is_new(("GPU-a", 79, 1, None), "log", 60)
