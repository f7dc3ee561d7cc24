"""The journal's files: damaged, unwritable, or written by another release."""

import asyncio
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

import msgspec
import pytest
from msgspec import Raw

from gpubus.base.errors import UserError
from gpubus.protocol.agent import Progress, Reading
from gpubus_node_agent.hardware.monitor import MonitorState
from gpubus_node_agent.store.event_queue import EventQueue
from gpubus_node_agent.store.journal import Journal
from gpubus_node_agent.store.recovery import recover
from tests.rig import eventually

PAGE = 4096
RECORD = b'{"faults":["Xid 79"]}'
HARDWARE = b'{"boot":"boot","log_position":7,"paused":true}'


@contextmanager
def started(folder):
    with closing(Journal(folder / "agent.journal")) as journal:
        recover(journal, MonitorState)
        yield journal, EventQueue("n", journal, "boot")


def hardware(journal):
    return msgspec.json.decode(journal.named("n")["hardware"], type=MonitorState)


def fill(journal, queue):
    """A judged fault on A. On B, unjudged, a grave Xid at each end of some pages of mild ones."""
    judged = queue.add("A", "xid", "driver", xid=79)
    queue.acknowledge(Progress(gpu="A", judged=judged.seq, record=Raw(RECORD)))
    journal.put("n", "hardware", HARDWARE)
    journal.commit()
    queue.add("B", "xid", "kernel_log", xid=48, log_position=7)
    for _ in range(60):
        queue.add("B", "xid", "driver", xid=13)
    queue.add("B", "clear", "operator")
    queue.add("B", "check", "driver", reading=Reading(remap_pending=False))
    queue.add("B", "xid", "driver", xid=119)
    journal.commit()


def damaged_versions(data, byte_step):
    """Each page zeroed, some bytes changed, and the file cut short."""
    for start in range(0, len(data), PAGE):
        yield data[:start] + bytes(len(data[start : start + PAGE])) + data[start + PAGE :]
    for at in (18, 63, *range(0, len(data), byte_step)):
        yield data[:at] + bytes([data[at] ^ 0x11]) + data[at + 1 :]
    yield from (data[: len(data) // 2], b"")


def lay_out(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_the_first_release_leaves_it(folder):
    (folder / "agent.journal.copy").unlink()
    with closing(sqlite3.connect(folder / "agent.journal")) as database:
        database.executescript("DROP TRIGGER unseal; DROP TABLE seal; VACUUM")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["agent.journal", "agent.journal-wal", "agent.journal.copy-wal"])
async def test_damage_to_any_one_file_loses_no_event_and_no_record(tmp_path, name):
    with started(tmp_path / "state") as (journal, queue):
        fill(journal, queue)
        files = read_files(tmp_path / "state")  # as a killed agent leaves them
        events, progress, journal_id = journal.events("n"), queue.progress(), queue.id

    for data in damaged_versions(files[name], 1499):
        lay_out(tmp_path / "state", files | {name: data})
        with started(tmp_path / "state") as (journal, queue):
            assert (journal.events("n"), queue.progress()) == (events, progress)
            assert (queue.id, hardware(journal).log_position) == (journal_id, 7)
            journal.commit()
            assert journal.problem is None


async def test_a_changed_byte_that_still_parses_is_noticed(tmp_path):
    with started(tmp_path) as (journal, queue):
        fill(journal, queue)
    path = tmp_path / "agent.journal"
    path.write_bytes(path.read_bytes().replace(b'"xid":48', b'"xid":43'))

    with started(tmp_path) as (journal, queue):
        assert [event.xid for event in queue.suspects("B")] == [48]
    assert len(list(tmp_path.glob("agent.damaged-*"))) == 1


@pytest.mark.slow
async def test_a_journal_without_a_copy_opens_whatever_the_damage(tmp_path):
    with started(tmp_path / "state") as (journal, queue):
        fill(journal, queue)
    as_the_first_release_leaves_it(tmp_path / "state")
    original = (tmp_path / "state/agent.journal").read_bytes()

    for data in damaged_versions(original, 307):
        if data[60:64] == original[60:64] or not any(data[60:64]):  # Or it claims a later format.
            lay_out(tmp_path / "state", {"agent.journal": data})
            with started(tmp_path / "state") as (journal, queue):
                queue.add("A", "xid", "driver", xid=13)
                journal.commit()
                assert journal.problem is None


async def test_a_salvage_keeps_the_faults_and_drops_whatever_could_heal_one(tmp_path):
    with started(tmp_path) as (journal, queue):
        fill(journal, queue)
        old_id = queue.id
    as_the_first_release_leaves_it(tmp_path)
    data = (tmp_path / "agent.journal").read_bytes()
    pages = [data[at : at + PAGE] for at in range(0, len(data), PAGE)]
    middle = next(p for p in pages if p.count(b'"xid":13') == p.count(b'"kind"') > 10)
    (tmp_path / "agent.journal").write_bytes(data.replace(middle, bytes(PAGE)))

    with started(tmp_path) as (journal, queue):
        sent = list(queue.unsent())
        assert [(e.kind, e.xid, e.reading) for e in sent] == [
            ("xid", 48, None),
            ("check", None, None),
            ("xid", 119, None),
        ]
        assert {(e.journal, e.log_position) for e in sent} == {(queue.id, -1)}
        assert queue.id != old_id
        assert bytes(queue.progress()[0].record) == RECORD
        assert hardware(journal) == MonitorState(boot="boot", paused=True)


@contextmanager
def full_disk():
    """No file may grow beyond one byte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def test_what_a_full_disk_refused_is_written_once_there_is_room(tmp_path, capsys):
    with started(tmp_path / "state") as (journal, queue):
        await asyncio.sleep(0)
        with full_disk():
            queue.add("A", "xid", "kernel_log", xid=48)
            journal.commit()
        assert journal.problem
        queue.add("A", "xid", "kernel_log", xid=13)
        journal.put("n", "hardware", HARDWARE)
        await eventually(lambda: journal.problem is None)
        lay_out(tmp_path / "killed", read_files(tmp_path / "state"))

    with started(tmp_path / "killed") as (journal, queue):
        assert [event.xid for event in queue.unsent()] == [48, 13]
        assert hardware(journal).log_position == 7


async def test_the_log_position_never_moves_past_an_event_that_was_not_written(tmp_path, capsys):
    with started(tmp_path / "state") as (journal, queue):
        fill(journal, queue)
        with full_disk():
            queue.add("A", "xid", "kernel_log", xid=48, log_position=8)
            journal.commit()
        journal.put("n", "hardware", HARDWARE.replace(b"7", b"9"))
        journal.commit()
        lay_out(tmp_path / "killed", read_files(tmp_path / "state"))

    with started(tmp_path / "killed") as (journal, queue):
        assert (hardware(journal).log_position, len(queue.suspects("A"))) in ((7, 0), (9, 1))


async def test_after_a_rollback_the_first_releases_writes_count_and_the_copy_does_not(tmp_path):
    with started(tmp_path) as (journal, queue):
        fill(journal, queue)
    with closing(sqlite3.connect(tmp_path / "agent.journal")) as database, database:
        database.execute("REPLACE INTO named VALUES ('n', 'unhealthy', ?)", (b'{"A::0":"x"}',))

    with started(tmp_path) as (journal, queue):
        assert journal.named("n")["unhealthy"] == b'{"A::0":"x"}'
        assert journal.named("n")["hardware"] == HARDWARE
    assert not list(tmp_path.glob("*damaged*"))


async def test_a_damaged_journal_is_set_aside(tmp_path):
    (tmp_path / "agent.journal").write_bytes(b"not a database" * 100)
    with closing(Journal(tmp_path / "agent.journal")) as journal:
        assert journal.events("n") == []
    assert len(list(tmp_path.glob("agent.damaged-*"))) == 1


def test_a_journal_of_a_later_format_is_refused_and_kept(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="has format 2"):
        Journal(tmp_path / "journal")
    assert (tmp_path / "journal").exists()


def test_two_agents_cannot_share_a_journal(tmp_path):
    with closing(Journal(tmp_path / "journal")), pytest.raises(UserError, match="another agent"):
        Journal(tmp_path / "journal")
