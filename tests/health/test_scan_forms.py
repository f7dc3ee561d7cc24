"""However a log was exported, pasted, wrapped or cut, `gpubus scan` tells the truth about it."""

import csv
import html
import io
import json
import textwrap

import pytest

from gpubus_cli.commands.scan import explain
from gpubus_health.policy import Policy
from gpubus_node_agent.kernel_log.saved.file import read_log
from gpubus_node_agent.kernel_log.saved.finder import MessageFinder

XID = "NVRM: Xid (PCI:0000:3b:00): "
SXID = "nvidia-nvswitch2: SXid (PCI:0000:c6:00.0): "
DATA = "0x00000008 0x00000000 0x00000000 0x00000000 0x00000000)"
CHANGED = "154, GPU recovery action changed from "
VERDICTS = {
    f"{XID}120, pid='<unknown>', name=<unknown>, GSP task exception: load access fault": (
        120,
        "reset_gpu",
    ),
    f"{XID}31, pid=77123, name=serve, channel 0x00000010, intr 00000000. MMU Fault: ENGINE CE2": (
        31,
        "restart_app",
    ),
    f"{XID}145, RLW_REMAP Nonfatal XC0 i0 Link 11 (0x00000004 {DATA}": (145, "ignore"),
    f"{XID}146, TLW_RX Fatal XC1 i0 Link 02 (0x00000001 {DATA}": (146, "reset_gpu"),
    f"{XID}149, NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x026001c6 {DATA}": (149, "ignore"),
    f"{XID}149, NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x025001c6 {DATA}": (149, "reset_gpu"),
    f"{XID}{CHANGED}0x0 (None) to 0x2 (Node Reboot Required)": (154, "reboot_node"),
    f"{XID}{CHANGED}0x2 (Node Reboot Required) to 0x0 (None)": (154, "ignore"),
    "NVRM: GPU 0000:5c:00.0: GPU has fallen off the bus.": (79, "reboot_node"),
    "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)": "init_failed",
    "nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)": "pcie_failed",
    f"{SXID}24007, Fatal, Link 07 sourcetrack timeout error (First)": (24007, True),
    f"{SXID}22013, Non-fatal, Link 32 Minion Link DLREQ interrupt": (22013, False),
}
MESSAGES = list(VERDICTS)
DMESG = [f"[ 4410.{n:06}] {message}" for n, message in enumerate(MESSAGES)]
SYSLOG = [f"Jan  8 09:00:01 gpu-7 kernel: {message}" for message in MESSAGES]


def scanned(text):
    return explain(MessageFinder().feed(text, last=True), Policy())


def verdicts(report):
    return [
        *((event.xid, event.action) for event in report.events),
        *(fault.kind for fault in report.card_faults),
        *((error.sxid, error.fatal) for error in report.switch_errors),
    ]


def journal(message, transport="kernel"):
    return {"PRIORITY": "4", "MESSAGE": message, "_HOSTNAME": "gpu-7", "_TRANSPORT": transport}


def fields(record, indent=""):
    return "".join(f"{indent}{key}={value}\n" for key, value in record.items())


def as_csv(rows):
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


JOURNAL_FORMS = {
    "json": lambda record: json.dumps(record, separators=(",", ":")) + "\n",
    "json-pretty": lambda record: json.dumps(record, indent="\t", separators=(",", " : ")) + "\n",
    "json-sse": lambda record: f"data: {json.dumps(record)}\n\n",
    "export": lambda record: fields(record) + "\n",
    "verbose": lambda record: "Fri 2027-01-08 09:00:01.1 UTC [s=a;i=b]\n" + fields(record, "    "),
}
FORMS = {
    **{name: "".join(form(journal(m)) for m in MESSAGES) for name, form in JOURNAL_FORMS.items()},
    "dmesg --json": json.dumps({"dmesg": [{"pri": 4, "msg": m} for m in MESSAGES]}, indent=3),
    "one JSON array": json.dumps([{"tag": "", "line": line} for line in SYSLOG]),
    "one JSON string": json.dumps({"rc": 0, "stdout": "\n".join(DMESG)}),
    "syslog in a string": json.dumps("\n".join(["Jan  8 09:00:00 a cron[1]: ran", *SYSLOG])),
    "JSON in JSON": "\n".join(json.dumps({"log": json.dumps(journal(m))}) for m in MESSAGES),
    "Go's JSON": json.dumps(DMESG, indent=1).replace("<", "\\u003c").replace("'", "\\u0027"),
    "logfmt": "\n".join(f"level=warn msg={json.dumps(m)} node=gpu-7" for m in MESSAGES),
    "CSV": as_csv(("09:00:01", message, "gpu-7") for message in MESSAGES),
    "a page": "<pre>" + "<br>\n".join(map(html.escape, DMESG)) + "</pre>",
    "no-break spaces": "\n".join(DMESG).replace(" ", "\N{NO-BREAK SPACE}"),
    "curly quotes": "\n".join(DMESG).replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"),
    "a serial console": "\r\r\n".join(DMESG),
    "lost line ends": " ".join(DMESG),
    "grep's colours": "\n".join(DMESG).replace("Xid", "\x1b[01;31m\x1b[KXid\x1b[m\x1b[K"),
    "grep -o": "\n".join(m[m.find("SXid") :] if "SXid" in m else m for m in MESSAGES).replace(
        "NVRM: Xid", "Xid"
    ),
    "a ticket": "I ran\n```\n$ dmesg | grep NVRM\n" + "\n".join(DMESG) + "\n```\nAny ideas?",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_dmesg_gives(form):
    report, plain = scanned(FORMS[form]), scanned("\n".join(DMESG))
    assert (verdicts(report), report.unread) == (list(VERDICTS.values()), [])
    details = [[(e.pci, e.pid, e.process, e.text) for e in r.events] for r in (report, plain)]
    assert details[0] == details[1]


@pytest.mark.parametrize("row", ["| gpu-7 | {} | open |", "- `{}`", "09:00:01\t{}\tgpu-7"])
def test_what_follows_a_message_changes_no_verdict(row):
    assert verdicts(scanned("\n".join(map(row.format, MESSAGES)))) == list(VERDICTS.values())


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "cp1252"])
def test_each_encoding(tmp_path, encoding):
    (tmp_path / "log").write_text("\n".join(["é", *DMESG]), encoding=encoding, newline="\r\n")
    report = explain(read_log(tmp_path / "log"), Policy())
    assert verdicts(report) == list(VERDICTS.values())
    assert [event.line for event in report.events] == list(range(2, 11))


@pytest.mark.parametrize("form", JOURNAL_FORMS)
def test_the_journal_says_who_wrote_a_message(form):
    records = journal(MESSAGES[0]), journal(MESSAGES[3], "stdout"), journal(MESSAGES[1])
    report = scanned("".join(map(JOURNAL_FORMS[form], records)))
    assert ([event.xid for event in report.events], report.unread_lines) == ([120, 31], 1)


def test_a_journal_message_given_as_bytes_is_reported():
    assert scanned(JOURNAL_FORMS["json"](journal([*b"NVRM: Xid \xff"]))).unread_lines == 1


def test_rsyslog_counts_repeats():
    (event,) = scanned(f"Jan  8 09:00:01 a kernel: message repeated 4 times: [ {XID}8, Ch]").events
    assert (event.times, event.text) == (4, "Ch")


WRAPS = {
    "terminal": lambda line, width: [line[n : n + width] for n in range(0, len(line), width)],
    "terminal, trimmed": lambda line, width: [p.rstrip() for p in WRAPS["terminal"](line, width)],
    "words": lambda line, width: textwrap.wrap(line, width, break_on_hyphens=False),
    "hanging": lambda line, width: textwrap.wrap(line, width, subsequent_indent="    "),
    "reply": lambda line, width: [f"> {part}" for part in WRAPS["words"](line, width)],
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("lines", [DMESG, SYSLOG, MESSAGES], ids=["dmesg", "syslog", "bare"])
def test_wrapping_at_any_width_changes_no_verdict(lines, wrap):
    for width in range(40, 135):
        report = scanned("\n".join(part for line in lines for part in WRAPS[wrap](line, width)))
        assert (width, verdicts(report), report.unread) == (width, list(VERDICTS.values()), [])


@pytest.mark.parametrize(("wrap", "width"), [("terminal", 80), ("terminal", 61), ("reply", 72)])
def test_wrapped_text_comes_out_whole(wrap, width):
    report = scanned("\n".join(part for line in DMESG for part in WRAPS[wrap](line, width)))
    plain = scanned("\n".join(DMESG))
    assert [(e.process, e.text) for e in report.events] == [
        (e.process, e.text) for e in plain.events
    ]


@pytest.mark.parametrize("prefix", ["", "               ", "Jan  8 09:00:01 gpu-7 kernel: "])
@pytest.mark.parametrize("width", [45, 60, 80, 200])
@pytest.mark.parametrize("wrap", ["terminal", "words"])
def test_the_message_of_three_lines_counts_once(prefix, width, wrap):
    lines = (
        "NVRM: The NVIDIA GPU 0000:af:00.0",
        "NVRM: (PCI ID: 10de:20b5) installed in this system has",
        "NVRM: fallen off the bus and is not responding to commands.",
    )
    report = scanned("\n".join(p for line in lines for p in WRAPS[wrap](prefix + line, width)))
    assert (verdicts(report), report.unread) == ([(79, "reboot_node")], [])


@pytest.mark.parametrize("mark", ["", ">", "…"])
@pytest.mark.parametrize("after", ["", "\n[ 9.000000] usb 1-1: new device", "\nAny ideas?"])
@pytest.mark.parametrize("message", MESSAGES)
def test_a_line_cut_anywhere_gives_the_right_verdict_or_is_reported(message, mark, after):
    # Before this column, nothing shows that the line is about a fault.
    recognisable = {"NV": 5, "nvidia-": 19, "nvidia ": 24}
    shortest = next(n for start, n in recognisable.items() if message.startswith(start))
    for length in range(shortest, len(message)):
        report = scanned(f"[ 8.000000] {message[:length]}{mark}{after}")
        outcome = verdicts(report), report.unread_lines
        assert outcome in (([VERDICTS[message]], 0), ([], 1)), message[:length]
    assert verdicts(report) == [VERDICTS[message]]  # It had lost only its last character.


@pytest.mark.parametrize(
    "text",
    [
        f"{XID}149, NETI\nR_LINK_EVT Fatal \n1 more",
        "NV\nRM: GPU 0000:5c:00.0: GPU\n1 more",
        "N\nVRM: GPU 0000:3b:00.0: RmInitA\nusb 1-1: new device",
        "Xid (PCI:0000:c6:00.0): 24007, Fat\n",
        "nv\nidia 0000:3b:00.0: AER: ca\n1 more",
    ],
)
def test_a_line_both_wrapped_and_cut_is_reported(text):
    report = scanned(f"Jan  8 09:00:01 gpu-7 kernel: {text}")
    assert (verdicts(report), report.unread_lines) == ([], 1)
