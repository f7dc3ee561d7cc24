"""The flags of measuring and steering."""

from typing import Annotated, Literal

from gpubus.base.settings import Settings, about

HamiNames = Literal["current", "legacy", "both", "none"]


class UsageSettings(Settings, frozen=True, kw_only=True):
    usage_seconds: Annotated[
        float, about("Time between measurements of each pod's use.", ge=0.1, le=60)
    ] = 5
    hami_metrics: Annotated[HamiNames, about("Which of HAMi's metric names to serve too.")] = (
        "current"
    )
    pause_low_priority: Annotated[
        bool, about("Pause a card's other pods while one with nvidia.com/priority 0 computes.")
    ] = True
    lift_limits: Annotated[
        bool, about("Let a pod exceed its core limit while nobody else computes on its card.")
    ] = True

    @property
    def stale_seconds(self) -> float:
        """A measurement that is older says nothing of the present."""
        return 2 * self.usage_seconds + 5
