"""Who may do what on the bus. A login is named after its role."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpubus.protocol import subjects as s
from gpubus.protocol.subjects import Stream

GUESTS = "_R_"  # where NATS takes replies for other accounts
_ACCOUNT = "GPUBUS"
_API = "$JS.API"


def inbox_prefix(user: str) -> str:
    """Replies and stream deliveries come here, so no two logins may share one."""
    return f"_INBOX_{user}"


@dataclass(frozen=True)
class Role:
    name: str
    sends: tuple[str, ...] = ()
    hears: tuple[str, ...] = ()
    reads: tuple[Stream, ...] = ()  # through consumers, which reach the whole stream
    answers: tuple[str, ...] = ()  # the roles to whose inboxes it may reply
    # A stream can be made to copy another, so this amounts to reading them all.
    creates_streams: bool = False
    # Permissions do not cover a request's reply subject, so whoever may ask JetStream anything can
    # have its answer stored over a summary. From an account of its own, answers only go back there.
    guest: bool = False

    def may_publish(self) -> Iterator[str]:
        yield from self.sends
        yield from (
            f"{asker if asker == GUESTS else inbox_prefix(asker)}.>" for asker in self.answers
        )
        for name in (stream.name for stream in self.reads):
            yield f"{_API}.STREAM.INFO.{name}"
            yield f"{_API}.CONSUMER.CREATE.{name}"
            for verb in ("CREATE", "INFO", "MSG.NEXT", "DELETE"):
                yield f"{_API}.CONSUMER.{verb}.{name}.>"
            # NATS's second format of reply subjects has a domain and an account hash first.
            for kind in ("ACK", "FC"):
                yield from (f"$JS.{kind}.{name}.>", f"$JS.{kind}.*.*.{name}.>")
        if self.creates_streams:
            yield from (f"{_API}.STREAM.CREATE.{stream.name}" for stream in s.STREAMS)

    def may_subscribe(self) -> Iterator[str]:
        yield from self.hears
        yield f"{inbox_prefix(self.name)}.>"


_READ_LOCKS = f"{_API}.STREAM.MSG.GET.{s.LOCK_STREAM.name}"
_QUERIES = (s.HOLDERS(), s.WAITING(), s.QUOTAS(), s.EXPLAIN(), s.PLAN())
_REPORTS = (
    *(s.INVENTORY(), s.EVENTS(), s.HEALTH(), s.ALLOCATIONS(), s.SUMMARY(), s.HISTORY()),
    *(s.CONFIRMATIONS(), s.DISK_FULL(), s.USAGE()),
)
_REPORT_STREAMS = (
    s.FLEET_STREAM,
    s.EVENT_STREAM,
    s.HEALTH_STREAM,
    s.HISTORY_STREAM,
    s.ALLOCATION_STREAM,
)
_HEALTHS_STREAMS = (s.FLEET_STREAM, s.HEALTH_STREAM, s.HISTORY_STREAM, s.RECORD_STREAM)

AGENT = Role(
    "agent",
    sends=(s.INVENTORY(), s.EVENTS(), s.HELLO(), s.HEARTBEAT(), s.USAGE()),
    hears=(s.RECEIPTS(), s.ROLL_CALL(), s.COMMANDS(), s.USAGE_CALL(), s.REPAIR_ORDERS()),
    reads=(s.FLEET_STREAM,),
    answers=("operator",),
)
HEALTH = Role(
    "health",
    sends=(
        *(s.HEALTH(), s.SUMMARY(), s.HISTORY(), s.RECORDS(), s.CHECKPOINT()),
        *(s.CONFIRMATIONS(), s.DISK_FULL()),
        *(s.RECEIPTS(), s.ROLL_CALL(), s.LOCKS("health"), _READ_LOCKS),
        *(f"{_API}.STREAM.PURGE.{stream.name}" for stream in _HEALTHS_STREAMS),
        *(f"{_API}.STREAM.UPDATE.{stream.name}" for stream in s.STREAMS),
    ),
    # It hears its own subjects, to notice a deposed leader's writes.
    hears=(s.EVENTS(), s.HELLO(), s.HEARTBEAT(), s.FORGET(), s.HEALTH(), s.SUMMARY(), s.RECORDS()),
    reads=_HEALTHS_STREAMS,
    # A standby tests whether the leader is still connected.
    answers=("health", "operator", "allocator"),
    creates_streams=True,
)
ALLOCATOR = Role(
    "allocator",
    sends=(
        *(s.ALLOCATIONS(), s.PODS(), f"{_API}.STREAM.PURGE.{s.POD_STREAM.name}"),
        s.REPAIR_ORDERS(),
        s.WAITING(),  # to learn whether another runs
        s.FORGET(),
    ),
    hears=(s.HISTORY(), s.SUBMIT(), s.RELEASE(), *_QUERIES),
    reads=(s.FLEET_STREAM, s.POD_STREAM),
    answers=("operator", "allocator", GUESTS),
    creates_streams=True,
)
OPERATOR = Role(
    "operator",
    sends=(
        s.COMMANDS(),
        s.FORGET(),
        s.SUBMIT(),
        s.RELEASE(),
        *_QUERIES,
        _READ_LOCKS,
        s.USAGE_CALL(),
    ),
    hears=_REPORTS,
    reads=_REPORT_STREAMS,
)
VIEWER = Role(
    "viewer",
    sends=(*_QUERIES, _READ_LOCKS, s.USAGE_CALL()),
    hears=_REPORTS,
    reads=_REPORT_STREAMS,
    guest=True,
)
SUBSCRIBER = Role(
    "subscriber", hears=(s.HEALTH(), s.CONFIRMATIONS()), reads=(s.HEALTH_STREAM,), guest=True
)

ROLES = {role.name: role for role in (AGENT, HEALTH, ALLOCATOR, OPERATOR, VIEWER, SUBSCRIBER)}


def may_create_streams(user: str | None) -> bool:
    return user not in ROLES or ROLES[user].creates_streams


def authorization_config(passwords: Mapping[str, str]) -> str:
    """nats-server configuration with a login for each role, given each one's password."""
    home: dict[str, Any] = {"jetstream": "enabled", "users": [], "exports": []}
    accounts = {_ACCOUNT: home}
    exported: dict[tuple[str, str], list[str]] = {}
    for role in ROLES.values():
        user = {
            "user": role.name,
            "password": passwords[role.name],
            "permissions": {
                "publish": {"allow": list(role.may_publish())},
                "subscribe": {"allow": list(role.may_subscribe())},
            },
        }
        if not role.guest:
            home["users"].append(user)
            continue
        name = f"{_ACCOUNT}_{role.name.upper()}"
        asked = ["$JS.API.>", "$JS.ACK.>", "$JS.FC.>", *(x for x in role.sends if x[0] != "$")]
        crossing = [
            *(("service", x) for x in asked),
            *(("stream", x) for x in role.may_subscribe()),
        ]
        imports = [{kind: {"account": _ACCOUNT, "subject": subject}} for kind, subject in crossing]
        accounts[name] = {"users": [user], "imports": imports}
        for export in crossing:
            exported.setdefault(export, []).append(name)
    for (kind, subject), guests in exported.items():
        many_replies = {"response_type": "stream"} if subject == "$JS.API.>" else {}
        home["exports"].append({kind: subject, "accounts": guests, **many_replies})
    return f"accounts: {json.dumps(accounts, indent=2, ensure_ascii=False)}\n"
