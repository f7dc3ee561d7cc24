"""Judges whether a message is whole, and what can be concluded from one that is not."""

import re
from typing import NamedTuple

from gpubus.xids import RECOVERY_ACTION_CHANGED, meaning
from gpubus_node_agent.kernel_log.parser import Entry, parse_message

CUT = "cut before its verdict"
UNKNOWN = "not understood"
BY_A_PROCESS = "not written by the kernel"


class Found(NamedTuple):
    """One message. With neither an entry nor a problem, it is known to report no fault."""

    text: str
    entry: Entry | None = None
    problem: str | None = None  # why it could not be read
    times: int = 1


_NO_FAULT = re.compile(
    r"NVRM: (?:GPU (?:\S+ )?(?:Board Serial Number|serial number is)|Persistence mode is"
    # These follow a fault that has a message of its own.
    r"|GPU \S+ rm_init_adapter failed|A GPU crash dump has been created"
    r"|nvidia-bug-report\.sh as root|the NVIDIA kernel module is unloaded)"
    r"|nvidia \S+ (?:AER: )?PCIe Bus Error: severity=Correct"
)
_WORD = "0x[0-9a-fA-F]{8}"
_WHOLE_BY_TEXT = re.compile(
    rf"\w+ +(?:Fatal|Nonfatal) +XC\d +i\d +Link +-?\d+ +\({_WORD}(?: {_WORD})*\)"
    r"|.* from 0x\w+ \([^()]*\) to 0x[0-9a-fA-F]+ \([^()]*\)"
)
_NVLINK_SEVERITY = re.compile(rf"(.*?)(Fatal|Nonfatal)(?:[^(]*\(({_WORD}))?")
_NEW_RECOVERY_ACTION = re.compile(r"\) +to +(0x[0-9a-fA-F]{1,8})\b")
_SXID_STARTS = ("Fatal, ", "Non-fatal, ", "Correctable, ", "Severity 0 ", "Severity 1 ", "Data {")
_WHOLE_SXID = re.compile(r"(?:Fatal|Non-fatal|Correctable), (?:Link \d\d+ |(?!L)\S)")
_BARE_SXID = re.compile(r"SXid|Xid \S+ \d{5}")  # A line may break after the S.
_UUID_LENGTH = 40
_CUT_MARKS = ">$.…"  # what pagers and editors put at the edge of the screen


def parse(message: str) -> Entry | None:
    """Also with the driver's name left off, as `grep -o` does, or with its spacing changed."""
    if _BARE_SXID.match(message):
        message = f"nvidia-nvswitch0: S{message.removeprefix('S')}"
    elif message.startswith("Xid"):
        message = f"NVRM: {message}"
    return parse_message(message) or parse_message(" ".join(message.split()))


def is_whole(entry: Entry | None) -> bool:
    """Whether nothing that matters can be missing from its end."""
    if entry is None:
        return False
    text = entry.text
    match entry.kind:
        case "xid" if meaning(entry.code).decided_by == "text":
            return bool(_WHOLE_BY_TEXT.fullmatch(text))
        case "xid":
            return not ("pid=".startswith(text[:4]) or "name=".startswith(text[:5]))
        case "sxid":
            return bool(_WHOLE_SXID.match(text))
        case "uuid":
            return len(text) == _UUID_LENGTH
        case "init_failed":
            return text.endswith(")")
    return True


def judge(message: str, entry: Entry | None, times: int) -> Found:
    if entry is None:
        return Found(message, problem=None if _NO_FAULT.match(message) else UNKNOWN)
    if entry.kind == "xid":
        cut = deciding_text(entry) is None
    elif entry.kind == "sxid":
        start = entry.text.rstrip(_CUT_MARKS)
        cut = not entry.fatal and any(whole[:-1].startswith(start) for whole in _SXID_STARTS)
    else:
        cut = entry.kind == "uuid" and not is_whole(entry) and message[-1] in _CUT_MARKS
    return Found(message, problem=CUT) if cut else Found(message, entry, None, times)


def deciding_text(xid: Entry) -> str | None:
    """The words that decide an Xid's action, in the driver's form. None if they were cut off.

    Health's policy trusts only a text that ends as the driver ends it. A saved line may end
    early, or go on with a table's next cell.
    """
    if meaning(xid.code).decided_by != "text":
        return xid.text
    if xid.code == RECOVERY_ACTION_CHANGED:
        asked = _NEW_RECOVERY_ACTION.search(xid.text)
        return asked and f"() to {asked[1]} ()"
    # A wrapped line may have gained a space inside a word, and Markdown escapes underscores.
    if not (stated := _NVLINK_SEVERITY.match(re.sub(r"[ \\]", "", xid.text))):
        return None
    unit, severity, cause = stated.groups()
    # Whether a fatal NETIR error matters depends on its first word of data.
    if severity == "Fatal" and "NETIR" in unit and not cause:
        return None
    return f"{unit} {severity} XC0 i0 Link 0 ({cause or '0x00000000'})"
