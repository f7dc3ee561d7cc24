"""The latest version of each pod that has not finished."""

from collections.abc import Iterator, MutableMapping

import msgspec

from gpubus.kube.objects import Pod

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Pod).decode


class PodTable(MutableMapping[str, Pod]):
    """By UID. Bound pods are many and seldom read, so they are kept encoded, which is smaller."""

    def __init__(self) -> None:
        self.unbound: dict[str, Pod] = {}
        self._bound: dict[str, bytes] = {}

    def __getitem__(self, uid: str) -> Pod:
        return self.unbound.get(uid) or _decode(self._bound[uid])

    def __setitem__(self, uid: str, pod: Pod) -> None:
        if pod.spec.node_name:
            self.unbound.pop(uid, None)
            # Copied, since the encoder's result keeps up to half as much again in spare room.
            self._bound[uid] = bytes(memoryview(_encode(pod)))
        else:
            self.unbound[uid] = pod

    def __delitem__(self, uid: str) -> None:
        if not self.unbound.pop(uid, None):
            del self._bound[uid]

    def __contains__(self, uid: object) -> bool:
        return uid in self.unbound or uid in self._bound

    def __iter__(self) -> Iterator[str]:
        yield from self.unbound
        yield from self._bound

    def __len__(self) -> int:
        return len(self.unbound) + len(self._bound)
