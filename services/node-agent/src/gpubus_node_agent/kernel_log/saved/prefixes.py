"""What the text before a message tells. Any prefix will do, unless it names another writer."""

import re

TIME_STAMP = (
    r"(?<![\d:])\d\d:\d\d:\d\d(?!\)|\.\d[:)])"  # but not the end of a PCI address
    r"|\[ *[+<]? *\d+\.\d{3}|\d,\d+,\d+,[-c+][,;]|\[\w{3} ?\d+ \d\d:\d\d\]"
)
_TIME_STAMP = re.compile(TIME_STAMP)

_PRIORITY = re.compile(r"\s*(?:<(\d{1,3})>|(\d{1,3}),\d+,\d+[^;]*;)")
_FIRST_USER_PRIORITY = 8
_USER_FACILITY = re.compile(r"(?:^|: )(?:user|daemon) *: *[a-z]+ *: ")  # dmesg -x and Talos
# In syslog's and journalctl's lines, the writer follows the time and the host.
_WRITER = re.compile(
    r"\d\d:\d\d:\d\d\S* (?:[A-Z]{3,5} )?[^\s:]+ ([^\s:]+): |(?<!\S)([^\s:]+\[\d+\]): "
)
_KERNEL = re.compile(r"kern|vmunix|dmesg|kmsg|klogd|console", re.IGNORECASE)
_LEVEL = r"(?i:emerg|alert|crit|err|error|warn|warning|notice|info|debug)"
_UPTIME = r"\[ *\d+\.\d+\]"
_ENDS_WITH_UPTIME = re.compile(rf"{_UPTIME}(?: *\[[^\[\]]*\])? *\Z")
# Another part of the kernel starts its message with its own name, and may quote a process.
_OTHER_MESSAGE = re.compile(
    rf"(?:{_UPTIME} |kernel: |\d,-;)(?!{_LEVEL}:|message repeated|[\w -]*kernel:)[A-Za-z][\w -]*: "
)
_JOURNAL_MESSAGE = re.compile(r"\s*\"?MESSAGE\"? ?[=:]")
_JOURNAL_RECORD_EDGE = re.compile(r"\n(?:[{}]?|\S.* \[s=.*)(?=\n)")
_USER_TRANSPORT = re.compile(r"_TRANSPORT\"? ?[=:] ?\"?(?:stdout|syslog|journal)")
_REPEATED = re.compile(r"message repeated (\d{1,9}) times: \[")
_USUAL = re.compile(
    rf"(?:\w{{3}} [ \d]\d \d\d:\d\d:\d\d [\w.-]+ kernel: )?(?:{_UPTIME} )?", re.ASCII
)


def is_usual(prefix: str) -> bool:
    """Plain dmesg or syslog, about which the other functions have nothing to say."""
    return bool(_USUAL.fullmatch(prefix))


def has_time_stamp(prefix: str) -> bool:
    return bool(_TIME_STAMP.search(prefix))


def names_another_writer(prefix: str) -> bool:
    priority = _PRIORITY.match(prefix)
    if priority and int(priority[1] or priority[2]) >= _FIRST_USER_PRIORITY:
        # A relay may change the facility, but then it names the kernel as the writer.
        return " kernel" not in prefix
    if _USER_FACILITY.search(prefix):
        return True
    if _ENDS_WITH_UPTIME.search(prefix):
        return False  # the kernel's own line, or a service's copy of it
    # Where line ends were lost, the earlier writers are those of other messages.
    *_, writer = None, *_WRITER.finditer(prefix)
    if writer and not _KERNEL.match(name := writer[1] or writer[2]):
        return not re.fullmatch(_LEVEL, name)
    return bool(_OTHER_MESSAGE.search(prefix, writer.start() if writer else 0))


def is_journal_field(prefix: str) -> bool:
    """As in journalctl's verbose, export and json-pretty forms, which have a field per line."""
    return bool(_JOURNAL_MESSAGE.match(prefix))


def journal_names_another_writer(before: str, after: str) -> bool:
    """Looks through the fields of one record, on both sides of its message."""
    own = _JOURNAL_RECORD_EDGE.split(before)[-1] + _JOURNAL_RECORD_EDGE.split(after)[0]
    return bool(_USER_TRANSPORT.search(own))


def repeats(prefix: str) -> int | None:
    """rsyslog puts equal messages on one line, in brackets after their count."""
    return int(repeated[1]) if (repeated := _REPEATED.search(prefix)) else None
