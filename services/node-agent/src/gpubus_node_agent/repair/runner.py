"""Takes a node's repairs through their steps."""

import secrets
from datetime import UTC, datetime
from typing import NoReturn

import structlog
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.protocol.repair import Cancel, Order, Proceed, Rehearsal, Repair, RepairOrders, Start
from gpubus.runtime.tasks import together
from gpubus_node_agent.delivery import DeliverySettings
from gpubus_node_agent.delivery.claims import prepared_claims
from gpubus_node_agent.node import Node, Signal
from gpubus_node_agent.repair.claims import with_claims
from gpubus_node_agent.repair.reboot_file import RebootFile
from gpubus_node_agent.repair.settings import RepairSettings
from gpubus_node_agent.repair.steps import Result, StepError, advance, with_detail
from gpubus_node_agent.repair.tools import Tools

log = structlog.get_logger()

_CANCELLABLE = ("queued", "draining", "releasing")
_JUDGEMENT_SECONDS = 30


class RepairRunner:
    """Writes each step down before it acts. The allocator's orders move a repair up to the reset;
    from there it needs nobody else."""

    def __init__(
        self, node: Node, tools: Tools, settings: RepairSettings, delivery: DeliverySettings
    ) -> None:
        self._node = node
        self._delivery = delivery
        self._tools = tools
        self._limits_seconds = {
            "draining": settings.repair_drain_seconds,
            "releasing": settings.repair_release_seconds,
        }
        self._reboot_file = settings.reboot_file and RebootFile(settings.reboot_file, node)
        # By id. A finished one stays until its GPUs are repaired again or cleared.
        self._repairs = node.stored("repairs", dict[str, Repair]) or {}
        self._due: dict[str, None] = {}  # the ids of those with work to do
        self._changed = Signal()
        for repair in self._repairs.values():
            if repair.step in ("resetting", "testing") or self._was_rebooted(repair):
                self._due[repair.id] = None

    def start(self, gpu: str, rehearsal: Rehearsal | None = None, fault_event: str = "") -> str:
        """Returns the repair's id, also that of one which is already under way."""
        if running := self._active_on(gpu):
            return running.id
        inventory = self._node.inventory
        card = next((one for one in inventory.gpus if one.uuid == gpu), None)
        if card is None:
            raise UserError(f"{gpu} does not answer, so no reset can reach it; reboot the node")
        if card.vendor != "nvidia":
            raise UserError(f"{gpu} is an Ascend chip; only NVIDIA cards can be repaired")
        if rehearsal and not inventory.simulated:
            raise UserError(f"{inventory.node} has real GPUs; --rehearse is for simulated ones")
        gpus = self._tools.gpus_to_reset(card)
        if busy := next(filter(self._active_on, gpus), None):
            raise UserError(f"{gpu} resets only with {busy}, which is being repaired")
        return self._queue(gpus, rehearsal, fault_event).id

    def cancel(self, gpu: str) -> str:
        repair = self._active_on(gpu)
        if repair is None:
            raise UserError(f"{gpu} is not being repaired")
        if repair.step not in _CANCELLABLE:
            raise UserError(f"the repair of {gpu} is {repair.step}; it is too late to cancel it")
        return self._advance(repair, "stopped", "An operator cancelled it").id

    def before_clear(self, gpu: str) -> None:
        if repair := self._active_on(gpu):
            raise UserError(
                f"{gpu} is being repaired ({repair.step}); wait, or use `gpubus repair --cancel`"
            )
        if any(gpu in repair.gpus for repair in self._repairs.values()):
            self._forget((gpu,))
            self._node.store("repairs", self._repairs)

    def on_orders(self, message: RepairOrders) -> None:
        if self._reboot_file and message.reboot_needed:
            self._reboot_file.request()
        for order in message.orders:
            self._obey(order)

    async def run(self) -> None:
        await self._node.surveyed.wait()
        if self._reboot_file:
            await together(self._work(), self._reboot_file.run())
        await self._work()

    def _obey(self, order: Order) -> None:
        if isinstance(order, Start):
            self._start_automatic(order)
            return
        seen = order.repair
        repair = self._repairs.get(seen.id)
        if repair is None:
            self._adopt(seen)
        elif repair.step in _CANCELLABLE and (repair.step, repair.since) == (seen.step, seen.since):
            if isinstance(order, Cancel):
                self._advance(repair, "stopped", order.why)
            elif not isinstance(order, Proceed):
                self._due.pop(repair.id, None)
                self._keep_waiting(repair, order.why)
            elif repair.step == "releasing":
                self._schedule(repair)
            else:
                self._advance(self._with_claims(repair), "done")

    def _with_claims(self, repair: Repair) -> Repair:
        inventory = self._node.inventory
        if inventory.delivery.mode == "none":
            return repair
        return with_claims(repair, inventory.gpus, prepared_claims(self._delivery).by_uid.values())

    def _start_automatic(self, order: Start) -> None:
        tried = any(repair.fault_event == order.fault_event for repair in self._repairs.values())
        if tried or order.gpu not in self._node.events.gpus:
            return
        try:
            self.start(order.gpu, fault_event=order.fault_event)
        except UserError as error:  # On record, so that it is seen and not ordered again.
            self._advance(self._queue((order.gpu,), None, order.fault_event), "stopped", str(error))

    def _adopt(self, repair: Repair) -> None:
        """Takes health's copy of a repair that the journal has lost."""
        known = {gpu for one in self._repairs.values() for gpu in one.gpus}
        # With events unjudged, the copy may be of a repair that was cleared a moment ago.
        is_current = not any(map(self._node.events.has_unjudged, repair.gpus))
        is_ours = set(repair.gpus).issubset(self._node.events.gpus)  # Two agents may share a name.
        if is_current and is_ours and known.isdisjoint(repair.gpus):
            self._write(repair)
            if repair.step in ("resetting", "testing"):
                self._schedule(repair)

    def _keep_waiting(self, repair: Repair, why: str) -> None:
        limit_seconds = self._limits_seconds.get(repair.step)
        if limit_seconds and (datetime.now(UTC) - repair.since).total_seconds() > limit_seconds:
            self._advance(repair, "stopped", f"After {limit_seconds:g} seconds: {why}")
        elif (changed := with_detail(repair, why)) != repair:
            self._write(changed)

    async def _work(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._due)
            repair = self._repairs.get(due := next(iter(self._due)))
            if repair and repair.step == "releasing":
                repair = await self._release_and_reset(repair)
            elif repair and repair.step == "resetting":  # The agent died in the middle of it.
                interrupted = StepError("interrupted", "The agent was restarted during the reset")
                repair = await self._end_reset(repair, interrupted)
            elif repair and self._was_rebooted(repair):
                repair = self._advance(repair, "rebooted", "The node has been rebooted")
            if repair and repair.step == "testing":
                await self._test(repair)
            self._due.pop(due, None)

    async def _release_and_reset(self, repair: Repair) -> Repair | None:
        obstacle = await self._tools.obstacle(repair)
        noted = repair if obstacle else await self._tools.with_settings(repair)
        if self._repairs.get(repair.id) != repair or repair.id not in self._due:
            return None  # It was cancelled, or told to wait, in the meantime.
        if obstacle:
            self._keep_waiting(repair, obstacle)
            return None
        repair = self._advance(noted, "done")
        try:
            # Health's copy undoes the reset's preparations if this node's disk does not keep ours.
            if not await self._node.until_judged(repair.gpus, _JUDGEMENT_SECONDS):
                raise StepError("retry", "Health did not record the step")
            await self._tools.reset(repair)
        except StepError as error:
            return await self._end_reset(repair, error)
        return await self._end_reset(repair, None)

    async def _end_reset(self, repair: Repair, error: StepError | None) -> Repair:
        try:
            await self._tools.restore(repair)
        except StepError as later:
            error = StepError("failed", f"{error}. {later}" if error else str(later))
        return self._advance(repair, error.result if error else "done", str(error or ""))

    async def _test(self, repair: Repair) -> None:
        try:
            self._advance(repair, "done", await self._tools.test(repair))
        except StepError as error:
            self._advance(repair, "failed", str(error))

    def _was_rebooted(self, repair: Repair) -> bool:
        return repair.step == "failed" and repair.boot != self._node.boot

    def _active_on(self, gpu: str) -> Repair | None:
        return next((one for one in self._repairs.values() if one.active and gpu in one.gpus), None)

    def _schedule(self, repair: Repair) -> None:
        self._due[repair.id] = None
        self._changed.notify()

    def _queue(self, gpus: tuple[str, ...], rehearsal: Rehearsal | None, event: str) -> Repair:
        # What a failed repair could not put back or did not test is now this one's to finish.
        failed = [r for r in self._repairs.values() if r.step == "failed" and set(r.gpus) & {*gpus}]
        repair = Repair(
            id=secrets.token_hex(6),
            gpus=gpus,
            step="queued",
            since=datetime.now(UTC),
            boot=self._node.boot,
            fault_event=event,
            persistent=tuple(gpu for r in failed for gpu in r.persistent if gpu in gpus),
            needs_test=bool(failed),
            rehearsal=rehearsal,
        )
        self._forget(gpus)
        return self._write(repair)

    def _forget(self, gpus: tuple[str, ...]) -> None:
        rests = (
            replace(repair, gpus=tuple(gpu for gpu in repair.gpus if gpu not in gpus))
            for repair in self._repairs.values()
        )
        self._repairs = {rest.id: rest for rest in rests if rest.gpus}

    def _advance(self, repair: Repair, result: Result, detail: str = "") -> Repair:
        return self._write(advance(repair, result, detail, datetime.now(UTC), self._node.boot))

    def _write(self, repair: Repair) -> Repair:
        log.info("repair", gpus=repair.gpus, step=repair.step, detail=repair.detail)
        self._repairs[repair.id] = repair
        for gpu in repair.gpus:
            self._node.record(gpu, "repair", repair=repair)
        self._node.store("repairs", self._repairs)
        return repair
