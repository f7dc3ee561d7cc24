"""Tells each container's HAMi-core whether to keep to its core limit, and whether to wait."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpubus.base.errors import UserError
from gpubus.base.quantities import resource_amount
from gpubus.cards import Card
from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.pods.resource_names import PRIORITY_RESOURCE
from gpubus.pods.tenants import Tenant
from gpubus.protocol.usage import Throttle
from gpubus_node_agent.delivery.cdi.limits import USAGE_FILE
from gpubus_node_agent.usage.attribution import Located, total
from gpubus_node_agent.usage.contention import HIGH_PRIORITY, LOW_PRIORITY, Contender, decide
from gpubus_node_agent.usage.pause_guard import PauseGuard
from gpubus_node_agent.usage.usage_file import Controls, UnusableFileError, UsageFile
from gpubus_node_agent.usage_settings import UsageSettings

_OPEN_SECONDS = 0.05


class SteeredContainer:
    """One run of a container, and its usage file."""

    def __init__(self, pod: str, name: str) -> None:
        self.pod, self.name = pod, name
        self.controls: Controls | None = None  # None while it cannot be steered
        self.launched = False  # HAMi-core has noted a kernel since the last look.
        self.problem = ""
        self._file: UsageFile | None = None
        self._opener: threading.Thread | None = None
        self._guard: PauseGuard | None = None

    def look(self, root: str) -> None:
        if self._file is None and not (self._opener and self._opener.is_alive()):
            # The way to the file may lead through a volume whose server never answers.
            self._opener = threading.Thread(target=self._open, args=(root,), daemon=True)
            self._opener.start()
            self._opener.join(_OPEN_SECONDS)
        before, self.controls = self.controls, None
        if self._file:
            try:
                self.controls, self.problem = self._file.read(), ""
            except (OSError, UnusableFileError) as error:
                self._note(error)
                self.close()
        now = self.controls
        self.launched = bool(before and now and before.last_kernel_time != now.last_kernel_time)

    def apply(self, throttle: Throttle, lease_seconds: float) -> Throttle | None:
        """What it is now told."""
        assert self._file and self.controls
        try:
            if self._guard and not (throttle == "paused" and self._guard.holds):
                self._release()
                self.controls = self._file.read()
            self._file.set_limit(self.controls, throttle != "unlimited")
            if throttle == "paused":
                offset = self.controls.recent_kernel_offset
                self._guard = self._guard or PauseGuard(self._file.fileno(), offset, lease_seconds)
                self._guard.renew()
            self._file.set_paused(self.controls, throttle == "paused")
            if self._guard and not self._guard.holds:  # It ran out as it was being renewed.
                self._release()
        except (OSError, UnusableFileError) as error:
            self._note(error)
            self.close()
            return None
        return throttle

    def close(self) -> None:
        self._release()
        if file := self._file:
            file.restore()
            file.close()
            self._file = None

    def _release(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.release()

    def _open(self, root: str) -> None:
        try:
            self._file = UsageFile(root, USAGE_FILE)
        except (OSError, UnusableFileError) as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        not_yet = isinstance(error, FileNotFoundError | ProcessLookupError)
        self.problem = "" if not_yet else getattr(error, "strerror", None) or str(error)


class Steering:
    """Does for a node what HAMi's monitor does. Priorities and cards come from the pods alone."""

    def __init__(self, settings: UsageSettings) -> None:
        self._settings = settings
        self._containers: dict[str, SteeredContainer] = {}  # by container id

    def steer(
        self,
        processes: Iterable[Located],
        tenants: Mapping[str, Tenant],
        cards: Mapping[str, Card],
        unknown_cards: Collection[str],
    ) -> dict[tuple[str, str], Throttle | None]:
        """What each container is now told, by pod and name. `tenants` goes by UID."""
        grouped: defaultdict[str, list[Located]] = defaultdict(list)
        for one in processes:
            grouped[(one.owner and one.owner.container_id) or str(one.process.pid)].append(one)
        for key in self._containers.keys() - grouped.keys():
            self._containers.pop(key).close()
        contenders = [self._contender(key, own, tenants, cards) for key, own in grouped.items()]
        settings, told = self._settings, {}
        throttles = decide(
            contenders, unknown_cards, pause=settings.pause_low_priority, lift=settings.lift_limits
        )
        for key, throttle in throttles.items():
            container = self._containers[key]
            told[container.pod, container.name] = container.apply(throttle, settings.stale_seconds)
        return told

    def problems(self) -> list[str]:
        return [
            f"the usage file of {one.pod}, container {one.name}, is left alone: {one.problem}"
            for one in self._containers.values()
            if one.problem
        ]

    def close(self) -> None:
        while self._containers:
            self._containers.popitem()[1].close()

    def _contender(
        self, key: str, own: list[Located], tenants: Mapping[str, Tenant], cards: Mapping[str, Card]
    ) -> Contender:
        cores = [one.process.used_cores for one in own]
        busy = any(cores) or (None if total(cores) is None else False)
        used_cards = frozenset(one.card for one in own)
        owner = own[0].owner
        if not owner or not owner.container:
            return Contender(key=key, cards=used_cards, busy=busy)
        tenant = tenants[owner.pod_uid]
        devices = tenant.devices.get(owner.container, ())
        booked = [(cards.get(owner_uuid(device.device)), device) for device in devices]
        # A container that sees cards beyond its own must not pause the pods there.
        own_cards = frozenset(card.uuid for card, _ in booked if card)
        if not used_cards <= own_cards:
            return Contender(key=key, cards=used_cards, busy=busy)
        steered = None
        if any(card and card.is_part(device) for card, device in booked):
            if not (steered := self._containers.get(key)):
                steered = self._containers[key] = SteeredContainer(own[0].pod, owner.container)
            steered.look(f"/proc/{min(one.process.pid for one in own)}/root")
        return Contender(
            key=key,
            cards=own_cards,
            priority=_priority(tenant.pod, owner.container),
            busy=True if steered and steered.launched else busy,
            steerable=bool(steered and steered.controls),
            booked_cores=any(device.cores for device in devices),
        )


def _priority(pod: Pod, container: str) -> int:
    limits = next(one.resources.limits for one in pod.all_containers if one.name == container)
    try:
        high = resource_amount(PRIORITY_RESOURCE, limits.get(PRIORITY_RESOURCE, "1")) == 0
    except UserError:
        high = False
    return HIGH_PRIORITY if high else LOW_PRIORITY
