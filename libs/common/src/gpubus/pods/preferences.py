"""The annotations by which a pod picks cards and policies, as HAMi names them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from gpubus.base.errors import suggest
from gpubus.kube.objects import Metadata
from gpubus.pods.resource_names import RefusedError, ResourceNames

Policy = Literal["binpack", "spread"]

USE_TYPE = "nvidia.com/use-gputype"
AVOID_TYPE = "nvidia.com/nouse-gputype"
USE_UUID = "nvidia.com/use-gpuuuid"
AVOID_UUID = "nvidia.com/nouse-gpuuuid"
NUMA_BIND = "nvidia.com/numa-bind"
MODE = "nvidia.com/vgpu-mode"
NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
WEIGHTS = "hami.io/device-scoring-weights"
KEYS = frozenset(
    (USE_TYPE, AVOID_TYPE, USE_UUID, AVOID_UUID, NUMA_BIND, MODE, NODE_POLICY, CARD_POLICY, WEIGHTS)
)
ASCEND_PINS = ("hami.io/use-", "hami.io/no-use-")

_POLICIES = ("binpack", "spread")
_CARD_POLICIES = (*_POLICIES, "numa", "mutex", "topology-aware")
_MODES = ("hami-core", "mig", "mps")


class Pin(Struct, frozen=True, gc=False):
    """UUID lists for one vendor or chip model. An empty `use` allows all; `avoid` wins."""

    applies_to: str
    use: frozenset[str]
    avoid: frozenset[str]


class Preferences(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    use_models: tuple[str, ...] = ()
    avoid_models: tuple[str, ...] = ()
    pins: tuple[Pin, ...] = ()
    modes: tuple[str, ...] = ()
    same_numa: bool = False
    alone: bool = False
    node_policy: Policy | None = None
    card_policy: Policy | None = None
    spare_links: bool = False  # a single card should be the one with the fewest links
    weights: tuple[int, int, int] = (1, 1, 1)  # slots, cores, memory


def read_preferences(pod: Metadata, names: ResourceNames) -> Preferences:
    given = tuple(
        item
        for item in pod.annotations.items()
        if item[0] in KEYS or item[0].startswith(ASCEND_PINS)
    )
    return _read(given, names)


@lru_cache(maxsize=4096)
def _read(items: tuple[tuple[str, str], ...], names: ResourceNames) -> Preferences:
    given = dict(items)

    def listed(key: str) -> tuple[str, ...]:
        return tuple(part.strip() for part in given.get(key, "").split(",") if part.strip())

    def chosen(key: str, valid: tuple[str, ...]) -> tuple[str, ...]:
        values = tuple(value.lower() for value in listed(key))
        for value in values:
            if value not in valid:
                raise _refuse(key, given[key], f"one of {', '.join(valid)}{suggest(value, valid)}")
        return values

    pin_keys = {"nvidia": (USE_UUID, AVOID_UUID)} | {
        chip.model: (f"hami.io/use-{chip.model}-uuid", f"hami.io/no-use-{chip.model}-uuid")
        for chip in names.chips.values()
    }
    card_policies = chosen(CARD_POLICY, _CARD_POLICIES)
    return Preferences(
        use_models=listed(USE_TYPE),
        avoid_models=listed(AVOID_TYPE),
        pins=tuple(
            Pin(name, frozenset(listed(use)), frozenset(listed(avoid)))
            for name, (use, avoid) in pin_keys.items()
            if listed(use) or listed(avoid)
        ),
        modes=chosen(MODE, _MODES),
        same_numa=bool({"true", "t", "1"} & {*chosen(NUMA_BIND, ("true", "false", *"tf10"))}),
        alone="mutex" in card_policies,
        node_policy=_first_policy(chosen(NODE_POLICY, _POLICIES)),
        card_policy=_first_policy(card_policies),
        spare_links="topology-aware" in card_policies,
        weights=_weights(given[WEIGHTS]) if WEIGHTS in given else (1, 1, 1),
    )


def _first_policy(chain: Iterable[str]) -> Policy | None:
    for name in chain:
        if name in _POLICIES:
            return "binpack" if name == "binpack" else "spread"
    return None


def _weights(text: str) -> tuple[int, int, int]:
    parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", part) for part in text.split(",")]
    weights = {part[1]: int(part[2]) for part in parts if part}
    if len(parts) != 3 or weights.keys() != {"slot", "core", "memory"} or not any(weights.values()):
        raise _refuse(WEIGHTS, text, "three whole numbers, not all 0: slot=1,core=2,memory=4")
    return weights["slot"], weights["core"], weights["memory"]


def _refuse(key: str, value: str, accepted: str) -> RefusedError:
    return RefusedError("bad_annotation", f"annotation {key} is {value!r}; use {accepted}")


@lru_cache(maxsize=4096)
def names_model(name: str, model: str) -> bool:
    """Whether `name` is part of `model`, not counting part of a number: A10 is no A100 or A10G."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]+", " ", text.lower())

    name = plain(name)
    before = r"(?<!\d)" if name[0].isdigit() else r"(?<![a-z])"
    after = r"(?![a-z\d])" if name[-1].isdigit() else ""
    return re.search(before + re.escape(name) + after, f"nvidia {plain(model)}") is not None
