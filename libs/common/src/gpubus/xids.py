"""What each Xid means and what to do about it.

Codes and actions follow NVIDIA's Xid catalog, which ends at 172:
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
Where it names a workflow or no action, the action is our reading.
"""

from typing import Literal, NamedTuple

Action = Literal["ignore", "restart_app", "reset_gpu", "reboot_node", "support"]

FELL_OFF_THE_BUS = 79
RECOVERY_ACTION_CHANGED = 154
# NVSwitch errors that stop the whole fabric, whichever port they name (Fabric Manager's guide).
ALWAYS_FATAL_SXIDS = frozenset({12020, 22003, 22011, *range(23001, 23018)})


class Meaning(NamedTuple):
    description: str
    action: Action  # what holds when `decided_by` has nothing to say
    # "driver": its recovery action. "text": the kernel log's words, and failing that the driver.
    decided_by: Literal["code", "driver", "text"] = "code"


def _engines(name: str, *codes: int) -> dict[int, Meaning]:
    return {xid: Meaning(f"fault in {name} {n}", "restart_app") for n, xid in enumerate(codes)}


UNKNOWN = Meaning("not in NVIDIA's catalog", "support", "driver")

CATALOG: dict[int, Meaning] = {
    **dict.fromkeys(range(1, 173), Meaning("not expected from a current GPU", "support")),
    **_engines("copy engine", 39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
    **_engines("video decoder", 68, 83, 84, 88, 89, 96, 97, 98),
    **_engines("JPEG decoder", 82, *range(99, 106)),
    **_engines("optical flow engine", 86, 139),
    8: Meaning("a channel timed out", "restart_app"),
    11: Meaning("bad command stream", "restart_app"),
    13: Meaning("exception in the compute engine", "restart_app"),
    14: Meaning("error raised on purpose by a test", "ignore"),
    25: Meaning("illegal command stream", "restart_app"),
    31: Meaning("access to an invalid GPU address", "restart_app"),
    32: Meaning("fault while fetching commands", "restart_app"),
    37: Meaning("firmware got a method it lacks", "ignore"),
    38: Meaning("firmware watchdog fired", "ignore"),
    43: Meaning("a channel stopped after an application's fault", "ignore"),
    44: Meaning("fault during a context switch", "ignore"),
    45: Meaning("a channel was torn down", "ignore"),
    46: Meaning("the GPU timed out", "reset_gpu"),
    48: Meaning("double-bit memory error", "reset_gpu"),
    54: Meaning("auxiliary power is missing", "support"),
    60: Meaning("fault in the video processor", "restart_app"),
    62: Meaning("a microcontroller halted", "reset_gpu"),
    63: Meaning("a memory row was marked for remapping", "ignore"),
    64: Meaning("a memory row could not be remapped", "reset_gpu"),
    66: Meaning("the driver touched a forbidden register", "ignore"),
    67: Meaning("the driver failed a firmware check", "ignore"),
    69: Meaning("class error in the compute engine", "restart_app"),
    74: Meaning("NVLink fault", "reset_gpu"),
    78: Meaning("a vGPU failed to start", "support"),
    79: Meaning("the GPU fell off the PCIe bus", "reboot_node"),
    80: Meaning("commands reached the GPU corrupted", "restart_app"),
    92: Meaning("frequent single-bit memory errors", "ignore"),
    93: Meaning("the InfoROM is past its wear limit", "ignore"),
    94: Meaning("memory error, contained to one application", "restart_app"),
    95: Meaning("memory error, not contained", "reset_gpu"),
    106: Meaning("test message from the management bus", "ignore"),
    107: Meaning("silent test message from the management bus", "ignore"),
    108: Meaning("a remote address failed to translate over NVLink", "ignore"),
    109: Meaning("a context switch timed out", "restart_app", "driver"),
    110: Meaning("security fault", "reset_gpu"),
    119: Meaning("a call to the GSP firmware timed out", "reset_gpu"),
    120: Meaning("the GSP firmware crashed", "reset_gpu"),
    121: Meaning("corrected error on the chip-to-chip link", "ignore"),
    136: Meaning("a link failed to train", "reset_gpu"),
    137: Meaning("privilege fault over NVLink", "ignore"),
    140: Meaning("a memory error escaped recovery", "reset_gpu"),
    141: Meaning("fault on CUDA's fast path", "ignore"),
    142: Meaning("fault in video encoder 3", "support"),
    143: Meaning("the GPU failed to initialise", "reset_gpu"),
    **{
        xid: Meaning(f"error in NVLink's {unit} unit", "reset_gpu", "text")
        for xid, unit in enumerate(("SAW", "RLW", "TLW", "TREX", "NVLPW", "NETIR", "MSE"), 144)
    },
    151: Meaning("encryption keys failed to rotate", "reboot_node"),
    152: Meaning("address fault in the deep learning accelerator", "ignore"),
    153: Meaning("the deep learning accelerator timed out", "ignore"),
    154: Meaning("the driver's recovery action changed", "reset_gpu", "text"),
    155: Meaning("NVLink fault raised by software", "reset_gpu"),
    156: Meaning("a failing unit was retired", "reset_gpu"),
    157: Meaning("a failing unit could not be retired", "ignore"),
    158: Meaning("fatal timeout", "reset_gpu"),
    159: Meaning("error on the coherent link to the CPU", "support"),
    160: Meaning("a memory channel was retired", "ignore"),
    161: Meaning("a memory channel could not be retired", "ignore"),
    162: Meaning("power smoothing is back on", "ignore"),
    163: Meaning("power smoothing turned off", "ignore"),
    164: Meaning("the power smoothing circuit is nearly worn out", "ignore"),
    165: Meaning("the power smoothing circuit is worn out", "ignore"),
    166: Meaning("encrypted NVLink traffic came before the link was ready", "reset_gpu", "driver"),
    167: Meaning("fatal PCIe timeout", "reset_gpu", "driver"),
    168: Meaning("errors have reduced the usable memory", "support", "driver"),
    169: Meaning("the security microcontroller halted", "reset_gpu", "driver"),
    170: Meaning("NVLink interrupt in confidential mode", "reset_gpu", "driver"),
    171: Meaning("detail of an Xid 48: it was in DRAM", "ignore"),
    172: Meaning("detail of an Xid 48: it was in SRAM", "ignore"),
}


def meaning(xid: int) -> Meaning:
    return CATALOG.get(xid, UNKNOWN)
