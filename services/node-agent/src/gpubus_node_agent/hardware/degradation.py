"""Tells a card that has been slow for some time from a moment's slowness. No I/O."""

import math
from collections import deque
from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpubus_node_agent.driver.base import LinkEnd, PolledGpu

_MIN_SAMPLES = 3


class _Rule(NamedTuple):
    """A sign counts once seen for `seen_seconds` of the last `window_seconds`, and in any case in
    `_MIN_SAMPLES` samples. It ends after `absent_seconds` without it."""

    seen_seconds: float = 0
    window_seconds: float = 0
    absent_seconds: float = 0


_RULES = {
    "power_brake": _Rule(absent_seconds=60),
    "thermal": _Rule(360, 600, 300),
    "slowdown": _Rule(360, 600, 300),  # also seen for a moment whenever the clocks change
    "pcie": _Rule(),
    "nvlink": _Rule(300, 300),  # Links train for a while after a boot or a reset.
    "fabric": _Rule(),
}
_CLOCK_CAUSES = {
    "power_brake": "the power supply's brake is slowing its clocks",
    "thermal": "heat is slowing its clocks",
    "slowdown": "the hardware is slowing its clocks",
}


class SpeedHistory(Struct, kw_only=True):
    """The best that a card has done in its slot, and what slows it now. It outlasts reboots,
    since that is when links fail to train."""

    pci: str
    pcie_lanes: int = 0
    nvlinks: dict[int, LinkEnd] = {}
    causes: dict[str, str] = {}  # by sign


class Speeds:
    """Follows the speed of each of a node's cards, in `histories`, which the caller stores."""

    def __init__(self, histories: dict[str, SpeedHistory], poll_seconds: float) -> None:
        self._histories = histories
        self._poll_seconds = poll_seconds
        self._samplers: dict[str, _Sampler] = {}

    def observe(
        self, card: PolledGpu, mig_slots: Container[str | None], now_seconds: float
    ) -> bool:
        """Returns whether its history changed. `mig_slots`: where the cards in MIG mode are."""
        uuid, pci = card.gpu.uuid, card.gpu.pci
        if uuid in self._histories and self._histories[uuid].pci != pci:
            self.forget(uuid)  # Another slot may have fewer lanes and links.
        history = self._histories.setdefault(uuid, SpeedHistory(pci=pci))
        if uuid not in self._samplers:
            self._samplers[uuid] = _Sampler(history, self._poll_seconds)
        before = replace(history, nvlinks=history.nvlinks.copy(), causes=history.causes.copy())
        self._samplers[uuid].observe(card, mig_slots, now_seconds)
        return history != before

    def causes(self, gpu: str) -> tuple[str, ...]:
        history = self._histories.get(gpu)
        return tuple(sorted(history.causes.values())) if history else ()

    def gpus_behind(self, switch_pci: str, port: int | None) -> set[str]:
        """Goes by every link that was ever up, since the one that failed is down by now."""
        if port is None:
            return set()
        end = LinkEnd(switch_pci, port)
        return {gpu for gpu, history in self._histories.items() if end in history.nvlinks.values()}

    def forget(self, gpu: str) -> None:
        self._histories.pop(gpu, None)
        self._samplers.pop(gpu, None)


class _Sampler:
    """Samples one card once a poll period, and keeps its `SpeedHistory` up to date."""

    def __init__(self, history: SpeedHistory, poll_seconds: float) -> None:
        self._history = history
        self._poll_seconds = poll_seconds
        self._sampled_at = -math.inf
        self._samples = {
            sign: deque[bool](maxlen=self._count(max(rule.window_seconds, rule.absent_seconds)))
            for sign, rule in _RULES.items()
        }

    def observe(
        self, card: PolledGpu, mig_slots: Container[str | None], now_seconds: float
    ) -> None:
        # Each Xid prompts a poll, and a burst of them must not pass for minutes.
        if now_seconds - self._sampled_at < 0.9 * self._poll_seconds:
            return
        self._sampled_at = now_seconds
        history, performance = self._history, card.performance
        history.pcie_lanes = max(history.pcie_lanes, performance.pcie_lanes or 0)
        history.nvlinks |= performance.nvlinks_up or {}
        for sign, cause in _signs(card, history, mig_slots).items():
            self._sample(sign, cause)

    def _count(self, seconds: float, at_least: int = _MIN_SAMPLES) -> int:
        return max(at_least, math.ceil(seconds / self._poll_seconds))

    def _sample(self, sign: str, cause: str | None) -> None:
        rule, samples, causes = _RULES[sign], self._samples[sign], self._history.causes
        samples.append(cause is not None)
        latest = list(samples)
        if cause is not None:
            seen = sum(latest[-self._count(rule.window_seconds) :])
            if sign in causes or seen >= self._count(rule.seen_seconds):
                causes[sign] = cause
        elif sign in causes:
            needed = self._count(rule.absent_seconds, at_least=1)
            if len(latest) >= needed and not any(latest[-needed:]):
                del causes[sign]
                samples.clear()


def _signs(
    card: PolledGpu, best: SpeedHistory, mig_slots: Container[str | None]
) -> dict[str, str | None]:
    """Each sign's cause, or None where it is absent. One that cannot be told now is left out."""
    now = card.performance
    signs = {"fabric": "its NVLink fabric has limited capacity" if now.fabric_limited else None}
    if (limits := now.clock_limits) is not None:
        if limits & {"power_brake", "thermal"}:  # Either also sets the general bit.
            limits -= {"slowdown"}
        signs |= {sign: cause if sign in limits else None for sign, cause in _CLOCK_CAUSES.items()}
    if now.pcie_lanes == best.pcie_lanes:
        signs["pcie"] = None
    elif now.pcie_lanes and not now.saving_power:
        signs["pcie"] = f"its PCIe link has narrowed from x{best.pcie_lanes} to x{now.pcie_lanes}"
    # MIG mode at either end switches a link off, and so does leaving a fabric partition.
    if card.gpu.mig is not None:
        signs["nvlink"] = None
    elif now.nvlinks_up is not None and not card.reading.fabric_registering:
        expected = {link for link, end in best.nvlinks.items() if end.pci not in mig_slots}
        down = ", ".join(map(str, sorted(expected - now.nvlinks_up.keys())))
        signs["nvlink"] = f"NVLink {down} was up and stays down" if down else None
    return signs
