"""Which action an Xid calls for: NVIDIA's catalog, the driver's word and operators' overrides."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Self, get_args

from gpubus.base.errors import UserError
from gpubus.base.settings import Settings, about
from gpubus.xids import RECOVERY_ACTION_CHANGED, Action, meaning

XidActions = Annotated[tuple[str, ...], about("Overrides of the Xid table, like 13=reset_gpu.")]

# The reasons that `--ignore-checks` can switch off.
CHECKS = (
    *("recovery_action", "ecc_errors", "remap_pending", "remap_failed", "sram_errors"),
    *("vendor_alarm", "fabric_not_ready", "fabric_failed", "compute_prohibited"),
    *("pcie_failed", "sxid", "degraded"),
)

# An action from this list takes devices out of service. The gravest comes last.
GRAVE: tuple[Action, ...] = ("reset_gpu", "reboot_node", "support")

ADVICE: dict[Action, str] = {
    "ignore": "This needs no action.",
    "restart_app": "Restart the application.",
    "reset_gpu": "Drain and reset the GPU, or reboot the node.",
    "reboot_node": "Drain and reboot the node.",
    "support": "Have the GPU inspected, then run `gpubus clear`.",
}

# NVML's nvmlDeviceGpuRecoveryAction_t. Zero asks for nothing.
_RECOVERY_ACTIONS: dict[int, tuple[str, Action]] = {
    1: ("a GPU reset", "reset_gpu"),
    2: ("a node reboot", "reboot_node"),
    3: ("an end to peer-to-peer traffic", "reset_gpu"),
    4: ("a drain and a GPU reset", "reset_gpu"),
    5: ("recovery of the IMEX domain", "support"),
    6: ("a bus reset", "reset_gpu"),
    7: ("a system reboot", "reboot_node"),
}
# The driver withdraws these only when the GPU has been reset.
ENDED_BY_RESET = frozenset({1, 2, 4, 6, 7})

# Both are anchored to the end of the text, out of reach of the process name that precedes it.
_NEW_RECOVERY_ACTION = re.compile(r"\) to 0x([0-9a-fA-F]{1,8}) \([^()]*\)\s*\Z")
_NVLINK_ERROR = re.compile(
    r"\b(Fatal|Nonfatal) +XC\d +i\d +Link +-?\d+ +\(0x([0-9a-fA-F]{8})[^()]*\)\s*\Z"
)
# The catalog ignores two causes of a link going down (bits 20 to 25), though the line says Fatal.
_HARMLESS_LINK_DOWN_CAUSES = frozenset({0b100110, 0b101000})


def driver_request(recovery_action: int) -> tuple[str, Action]:
    return _RECOVERY_ACTIONS.get(recovery_action, (f"recovery action {recovery_action}", "support"))


def stated_recovery_action(xid: int, text: str, polled: int | None) -> int | None:
    """The driver's recovery action: as an Xid 154 line gives it, or else as polled."""
    match = _NEW_RECOVERY_ACTION.search(text) if xid == RECOVERY_ACTION_CHANGED else None
    return int(match[1], 16) if match else polled


def catalog_action(xid: int, text: str = "", recovery_action: int | None = None) -> Action:
    _, fallback, decided_by = meaning(xid)
    if decided_by == "code":
        return fallback
    if decided_by == "text" and (error := _NVLINK_ERROR.search(text)):
        cause = int(error[2], 16) >> 20 & 0b111111
        harmless = "NETIR_LINK" in text and cause in _HARMLESS_LINK_DOWN_CAUSES
        return "reset_gpu" if error[1] == "Fatal" and not harmless else "ignore"
    asked = stated_recovery_action(xid, text, recovery_action)
    if asked is None:
        return fallback
    if asked:
        return driver_request(asked)[1]
    return "ignore" if decided_by == "text" else "restart_app"


class PolicySettings(Settings, frozen=True, kw_only=True):
    xid_actions: XidActions = ()
    ignore_checks: Annotated[
        tuple[str, ...], about("Reasons for which no card is taken out, like fabric_not_ready.")
    ] = ()
    max_degraded_out: Annotated[
        int, about("Take degraded cards out of service, up to this many in the fleet.", ge=0)
    ] = 0


@dataclass(frozen=True)
class Policy:
    """The operator's say in what takes a device out."""

    overrides: Mapping[int, Action] = field(default_factory=dict)
    enabled: frozenset[int] = frozenset()  # grave, whatever the catalog says
    disabled: frozenset[int] = frozenset()
    enable_all: bool = False
    disable_all: bool = False  # all `CHECKS` are ignored too
    ignored_checks: frozenset[str] = frozenset()
    max_degraded_out: int = 0

    @classmethod
    def from_settings(cls, settings: PolicySettings, environment: Mapping[str, str]) -> Self:
        ignored = frozenset(name.strip().lower() for name in settings.ignore_checks)
        if unknown := sorted(ignored.difference(CHECKS)):
            raise UserError(f"--ignore-checks: {unknown[0]!r} is not one of {', '.join(CHECKS)}")
        policy = cls.read(settings.xid_actions, environment)
        return replace(policy, ignored_checks=ignored, max_degraded_out=settings.max_degraded_out)

    @classmethod
    def read(cls, overrides: Iterable[str], environment: Mapping[str, str]) -> Self:
        enabled, enable_all = _plugin_list(environment.get("DP_ENABLE_HEALTHCHECKS", ""))
        disabled, disable_all = _plugin_list(environment.get("DP_DISABLE_HEALTHCHECKS", ""))
        return cls(
            dict(map(_override, overrides)),
            enabled,
            disabled,
            enable_all,
            disable_all and not enable_all,
        )

    def heeds(self, check: str) -> bool:
        return not self.disable_all and check not in self.ignored_checks

    def action(self, xid: int, text: str = "", recovery_action: int | None = None) -> Action:
        if xid in self.overrides:
            return self.overrides[xid]
        action = catalog_action(xid, text, recovery_action)
        if self.enable_all or xid in self.enabled:
            return action if action in GRAVE else "reset_gpu"
        return "ignore" if self.disable_all or xid in self.disabled else action


def _plugin_list(value: str) -> tuple[frozenset[int], bool]:
    """As NVIDIA's device plugin reads it, skipping what is malformed."""
    entries = {entry.strip().lower() for entry in value.split(",")}
    codes = frozenset(int(entry) for entry in entries if re.fullmatch("[0-9]{1,10}", entry))
    return codes, bool(entries & {"all", "xids"})


def _override(entry: str) -> tuple[int, Action]:
    xid, _, name = (part.strip().lower() for part in entry.partition("="))
    for action in get_args(Action):
        if name == action and re.fullmatch("[0-9]{1,10}", xid):
            return int(xid), action
    raise UserError(
        f"--xid-actions: {entry!r} is not XID=ACTION, with one of {', '.join(get_args(Action))}"
    )
