"""Health's reads from JetStream, and its writes."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import nats.errors
from msgspec import Raw
from nats.aio.msg import Msg

from gpubus.bus.connection import MAX_SUBJECT_BYTES, Bus
from gpubus.bus.replay import Replay
from gpubus.bus.stream_writer import StreamWriter
from gpubus.model.devices import owner_uuid
from gpubus.protocol import subjects
from gpubus.protocol.agent import Progress, Receipt
from gpubus.protocol.health import DeviceGroup, DeviceHealth, NodeHealth, StoredConfirmation
from gpubus.protocol.messages import Message, decode, encode
from gpubus.protocol.subjects import FLEET_STREAM, HEALTH_STREAM, HISTORY_STREAM, RECORD_STREAM
from gpubus.runtime.election import Term
from gpubus_health.fleet_health import Batch, FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.verdicts import Groups, standing

_CHECKPOINT = subjects.CHECKPOINT("summaries")
_SUMMARIES_IN_FLIGHT = 256
_FORGOTTEN_SUMMARY_SECONDS = 2.0  # long enough for every follower to read it


class Checkpoint(Message, frozen=True, kw_only=True):
    summary_seq: int  # The device messages of every summary up to this one are stored.


class Store:
    """A summary, which is what placement goes by, is stored only over the one that we know of.
    So a deposed leader's late write never replaces its successor's."""

    def __init__(self, bus: Bus, term: Term) -> None:
        self._bus = bus
        self._term = term
        self._term_number = 0
        self._confirmed_until = 0.0
        self._summary_seqs: dict[str, int] = {}  # by subject
        self._forgotten: dict[str, tuple[int, float]] = {}  # by subject: its sequence, and when
        self._devices = StreamWriter(bus, HEALTH_STREAM, self._require_lead)
        self._history = StreamWriter(bus, HISTORY_STREAM, self._require_lead)
        self._records = StreamWriter(bus, RECORD_STREAM, self._require_lead)

    def _require_lead(self) -> None:
        self._bus.require_connection()
        if not self._term.valid():
            raise nats.errors.Error("the lead has lapsed")

    async def load(self, fleet: FleetHealth, remembered: Iterable[GpuState], now: datetime) -> None:
        """`remembered` are the records that this process wrote before the bus was last away."""
        checkpoint = 0
        summaries: list[tuple[int, NodeHealth]] = []
        replays: list[Replay] = []
        # With none stored, the last leader was of a release without confirmations, or there is
        # nothing to confirm.
        last, remaining_seconds = None, fleet.silence_seconds

        def on_record(message: Msg) -> None:
            nonlocal checkpoint
            if message.subject == _CHECKPOINT:
                checkpoint = decode(message.data, Checkpoint).summary_seq
            else:
                fleet.restore(decode(message.data, GpuState), now, stored=True)

        def on_summary(message: Msg) -> None:
            nonlocal last, remaining_seconds
            if message.subject == subjects.STORED_CONFIRMATION:
                last = decode(message.data, StoredConfirmation)
                remaining_seconds = last.valid_seconds - replays[0].age_seconds(message)
                return
            seq = self._summary_seqs[message.subject] = message.metadata.sequence.stream
            summary = decode(message.data, NodeHealth)
            if summary.forgotten:
                self._forgotten[message.subject] = seq, time.monotonic()
            else:
                summaries.append((seq, summary))

        await self._bus.read(RECORD_STREAM, "gpubus.>", on_record)
        read_at = time.monotonic()
        await self._bus.read(FLEET_STREAM, subjects.SUMMARY(), on_summary, on_replay=replays.append)
        for seq, summary in summaries:
            devices = await self._last_published(summary.node) if seq > checkpoint else None
            fleet.restore_summary(summary, devices)
        for record in remembered:
            fleet.restore(record, now, stored=False)
        # The clock keeps the number rising where the stored one has been lost.
        self._term_number = max(last.term + 1 if last else 0, int(now.timestamp() * 1000))
        await self._promise_confirmations()
        await self.confirm(read_at + remaining_seconds)
        fleet.restore_confirmation(self.confirmed_seconds())

    async def _promise_confirmations(self) -> None:
        """A stream that was made anew, or updated by an earlier release, does not mention them."""
        info = await self._bus.jetstream.stream_info(HEALTH_STREAM.name)
        if info.config.description != HEALTH_STREAM.description:
            await self._bus.create_streams(update=True)

    async def confirm(self, until: float) -> None:
        """Lets readers trust what has been written until then, by `time.monotonic`."""
        self._require_lead()
        valid_seconds = max(0, until - time.monotonic())
        confirmation = StoredConfirmation(valid_seconds=valid_seconds, term=self._term_number)
        await self._bus.store(subjects.STORED_CONFIRMATION, confirmation)
        self._confirmed_until = until

    def confirmed_seconds(self) -> float:
        """What is left of the last confirmation that was stored."""
        return self._confirmed_until - time.monotonic()

    async def _last_published(self, node: str) -> Groups:
        last: list[DeviceHealth] = []
        await self._bus.read(
            HEALTH_STREAM,
            subjects.HEALTH(node),
            lambda message: last.append(decode(message.data, DeviceHealth)),
            last_only=True,
        )
        return tuple(
            DeviceGroup(
                gpu=health.gpu,
                devices=(health.device,),
                state=health.state,
                xid=health.xid,
                action=health.action,
                reason=health.reason,
                message=health.message,
                time=health.time,
            )
            for health in last
            if health.reason != "removed"
        )

    async def write(self, batch: Batch, records: dict[str, GpuState]) -> None:
        """A crash part of the way repeats messages, and never loses one."""
        # Before the first wait, while `records` holds nothing newer than the batch.
        stored = {gpu: encode(record) for gpu, record in batch.records.items()}
        receipts = [
            (subjects.RECEIPTS(node), encode(receipt))
            for node, receipt in receipts_for(batch, records, stored)
        ]
        # Summaries go first: by the time anyone hears of a fault, the allocator has been told.
        summary_seq = await self._write_summaries(list(batch.summaries.values()))
        await self._devices.write(_device_messages(batch, self._term_number))
        writes = [(subjects.RECORDS(gpu), data) for gpu, data in stored.items()]
        if batch.summaries:
            writes.append((_CHECKPOINT, encode(Checkpoint(summary_seq=summary_seq))))
        await self._history.write(
            (subjects.HISTORY(j.gpu, "mild" if j.mild else "grave"), encode(j))
            for j in batch.history
        )
        await self._records.write(writes)
        for subject, data in receipts:
            self._require_lead()
            if self._bus.fits(subject, data):
                await self._bus.client.publish(subject, data)

    async def purge(self, node: str, gpus: Iterable[str]) -> None:
        """The summary goes last, so that a purge that is cut short is done again."""
        purge, summary = self._bus.jetstream.purge_stream, subjects.SUMMARY(node)
        self._require_lead()
        # Only an inventory from before the silence: a newer one means that the agent is back.
        await purge(FLEET_STREAM.name, self._summary_seqs.get(summary), subjects.INVENTORY(node))
        await purge(HEALTH_STREAM.name, subject=subjects.HEALTH(node))
        for gpu in gpus:
            await self.purge_gpu(gpu, node)
        # Nobody who follows a stream hears of a purge, so a last summary stays for a moment.
        seq = await self._write_summary(NodeHealth(node=node, groups=(), forgotten=True))
        self._forgotten[summary] = seq, time.monotonic()

    async def purge_gpu(self, gpu: str, node: str | None = None) -> None:
        """Its device messages go too, unless they went with those of its `node`."""
        purge = self._bus.jetstream.purge_stream
        self._require_lead()
        if node is None:
            await purge(HEALTH_STREAM.name, subject=subjects.HEALTH(None, gpu))
        await purge(HISTORY_STREAM.name, subject=subjects.HISTORY(gpu))
        await purge(RECORD_STREAM.name, subject=subjects.RECORDS(gpu))

    async def purge_forgotten_summaries(self) -> None:
        for subject, (seq, written_at) in list(self._forgotten.items()):
            if time.monotonic() > written_at + _FORGOTTEN_SUMMARY_SECONDS:
                del self._forgotten[subject]
                if self._summary_seqs.get(subject) == seq:  # or else the node is back
                    self._require_lead()
                    await self._bus.jetstream.purge_stream(FLEET_STREAM.name, seq + 1, subject)
                    del self._summary_seqs[subject]

    async def _write_summaries(self, summaries: list[NodeHealth]) -> int:
        """Returns the highest sequence number."""
        if len(summaries) == 1:
            return await self._write_summary(summaries[0])
        seqs = [0]
        for start in range(0, len(summaries), _SUMMARIES_IN_FLIGHT):
            some = summaries[start : start + _SUMMARIES_IN_FLIGHT]
            seqs += await asyncio.gather(*map(self._write_summary, some))
        return max(seqs)

    async def _write_summary(self, summary: NodeHealth) -> int:
        subject, data = subjects.SUMMARY(summary.node), encode(summary)
        if not self._bus.fits(subject, data):
            if len(subject) > MAX_SUBJECT_BYTES:
                return 0
            data = encode(NodeHealth(node=summary.node, groups=()))  # All of it is unknown.
        self._require_lead()
        seq = await self._bus.replace(subject, data, self._summary_seqs.get(subject, 0))
        self._summary_seqs[subject] = seq
        return seq


def receipts_for(
    batch: Batch, records: dict[str, GpuState], stored: dict[str, bytes]
) -> Iterator[tuple[str, Receipt]]:
    for (node, journal), reply in batch.replies.items():
        gpus = tuple(
            Progress(
                gpu=gpu,
                judged=records[gpu].judged.get(journal, 0),
                record=Raw(stored.get(gpu) or encode(records[gpu])),
                unhealthy=_unhealthy_cards(records[gpu]),
            )
            for gpu in reply.gpus
        )
        yield node, Receipt(journal=journal, gpus=gpus, ask=reply.ask)


def _unhealthy_cards(record: GpuState) -> dict[str, str]:
    """A receipt may reach the agent before the summary does, so it too says what is out."""
    if not record.is_out:
        return {}
    groups = standing(record, None, datetime.now(UTC))
    return {owner_uuid(d): g.message for g in groups if g.state == "unhealthy" for d in g.devices}


def _device_messages(batch: Batch, term: int) -> Iterator[tuple[str, bytes]]:
    for node, record, group in batch.notices:
        on_mig = {d.id: d for d in record.card.devices} if record.card and record.card.mig else {}
        prefix = subjects.HEALTH(node, group.gpu).removesuffix("*")
        for device in group.devices:
            part = on_mig.get(device)
            health = DeviceHealth(
                node=node,
                gpu=group.gpu,
                device=device,
                gi=part.gi if part else None,
                ci=part.ci if part else None,
                state=group.state,
                xid=group.xid,
                action=group.action,
                reason=group.reason,
                message=group.message,
                event_id=group.event_id,
                time=group.time,
                term=term,
            )
            yield f"{prefix}{subjects.token(device)}", encode(health)
