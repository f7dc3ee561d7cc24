"""Feeds the scheduler and its ledger from the API server."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gpubus.kube import storage
from gpubus.kube.client import Kube
from gpubus.kube.objects import (
    Node,
    Object,
    Pod,
    PodDisruptionBudget,
    PriorityClass,
    ResourceQuota,
)
from gpubus.kube.watch import Watch
from gpubus_allocator.ledger import gangs
from gpubus_allocator.ledger.node import facts_of_node
from gpubus_allocator.scheduling.loop import SchedulerLoop
from gpubus_allocator.stand_ins.keeper import StandIns

K = TypeVar("K", bound=Object)

_STORAGE = "/apis/storage.k8s.io/v1"
# A cluster serves these only if their owners are installed or, for its own, turned on.
_DECLARATIONS = (
    (gangs.COSCHEDULING, "v1alpha1/podgroups"),
    (gangs.VOLCANO, "v1beta1/podgroups"),
    (gangs.KUBERNETES, "v1alpha2/podgroups"),
    (gangs.KUBERNETES, "v1beta1/podgroups"),
    (gangs.LEADER_WORKER_SET, "v1/leaderworkersets"),
)


class ClusterWatches:
    """One watch for each kind of object that bears on where a pod can run."""

    def __init__(
        self, kube: Kube, loop: SchedulerLoop, stand_ins: StandIns, on_node: Callable[[Node], None]
    ) -> None:
        self._kube, self._loop, self._on_node = kube, loop, on_node
        self._stand_ins = stand_ins
        self._ledger = ledger = loop.scheduler.ledger
        self.pods = Watch(kube, "/api/v1/pods", Pod, stand_ins.observe, stand_ins.forget)
        kinds: tuple[tuple[str, type[Object], Callable[[str, Any], None]], ...] = (
            ("/api/v1/nodes", Node, self._set_node),
            ("/api/v1/namespaces", Object, self._set_namespace),
            ("/api/v1/resourcequotas", ResourceQuota, ledger.set_quota),
            ("/api/v1/persistentvolumeclaims", storage.PersistentVolumeClaim, ledger.set_claim),
            ("/api/v1/persistentvolumes", storage.PersistentVolume, ledger.set_volume),
            (f"{_STORAGE}/storageclasses", storage.StorageClass, ledger.set_storage_class),
            (f"{_STORAGE}/csinodes", storage.CsiNode, ledger.set_attach_limits),
            (f"{_STORAGE}/volumeattachments", storage.VolumeAttachment, ledger.set_attachment),
            ("/apis/policy/v1/poddisruptionbudgets", PodDisruptionBudget, ledger.set_budget),
            (
                "/apis/scheduling.k8s.io/v1/priorityclasses",
                PriorityClass,
                ledger.set_priority_class,
            ),
        )
        self.all: list[Watch[Any]] = [self.pods, *(self._by_key(*kind) for kind in kinds)]
        for group, path in _DECLARATIONS:
            setter = partial(self._set_declaration, group)
            self.all.append(self._by_key(f"/apis/{group}/{path}", gangs.Declaration, setter, True))

    def in_sync(self) -> bool:
        return all(watch.synced.is_set() for watch in self.all)

    def _by_key(
        self,
        path: str,
        kind: type[K],
        setter: Callable[[str, K | None], None],
        optional: bool = False,
    ) -> Watch[K]:
        """`setter` gets each object's key with the object or, once it has gone, with None."""
        keys: dict[str, str] = {}
        uids: dict[str, str] = {}

        def update(item: K) -> None:
            keys[item.metadata.uid], uids[item.key] = item.key, item.metadata.uid
            setter(item.key, item)
            self._loop.wake()

        def delete(uid: str) -> None:
            # After a gap in the watch, a new object of the same name is seen before the old's end.
            if uids.get(key := keys.pop(uid, "")) == uid:
                del uids[key]
                setter(key, None)
                self._loop.wake()

        return Watch(self._kube, path, kind, update, delete, optional=optional)

    def _set_node(self, name: str, node: Node | None) -> None:
        if node is None:
            self._stand_ins.machines.remember(name)
        self._ledger.set_facts(name, facts_of_node(node) if node else None)
        self._stand_ins.on_cards.review(name)
        if node:
            self._on_node(node)

    def _set_namespace(self, name: str, namespace: Object | None) -> None:
        self._ledger.set_namespace(name, namespace.metadata.labels if namespace else None)

    def _set_declaration(self, group: str, key: str, found: gangs.Declaration | None) -> None:
        namespace, _, name = key.partition("/")
        self._loop.scheduler.set_declaration((group, namespace, name), found)
