"""What the credentials Job changes as time passes."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from gpubus.base.errors import UserError
from gpubus_cli.commands.credentials import (
    ALLOCATOR_TLS,
    LOGINS,
    NATS_TLS,
    NATS_USERS,
    SCHEDULER_TLS,
    SECRETS,
    wanted_secrets,
)

START = datetime(2030, 1, 1, tzinfo=UTC)
HOST = "gpubus-allocator.gpubus.svc"


def run(current=None, *, days=0, own=(), namespace="gpubus"):
    current = current or {name: {} for name in SECRETS}
    return wanted_secrets(current, namespace, own, START + timedelta(days=days))


def changed(before, after):
    return {name for name in SECRETS if before[name] != after[name]}


def verify(secret, trusting, *, days, host=HOST):
    store = Store([x509.load_pem_x509_certificate(trusting["ca.crt"])])
    policy = PolicyBuilder().store(store).time(START + timedelta(days=days))
    cert = x509.load_pem_x509_certificate(secret["tls.crt"])
    return policy.build_server_verifier(x509.DNSName(host)).verify(cert, [])


def test_certificates_are_renewed_a_month_before_their_end_and_passwords_stay():
    first = run()
    assert run(first, days=59) == first
    renewed = run(first, days=61)
    assert changed(first, renewed) == {NATS_TLS, ALLOCATOR_TLS, SCHEDULER_TLS}
    assert verify(renewed[ALLOCATOR_TLS], first[ALLOCATOR_TLS], days=150)
    with pytest.raises(VerificationError):
        verify(first[ALLOCATOR_TLS], first[ALLOCATOR_TLS], days=91)


def test_when_an_authority_is_renewed_old_and_new_trust_each_other():
    old = run(run(), days=2400)
    new = run(old, days=2470)
    assert old[ALLOCATOR_TLS]["ca.crt"] != new[ALLOCATOR_TLS]["ca.crt"]
    assert verify(old[ALLOCATOR_TLS], new[ALLOCATOR_TLS], days=2470)
    assert verify(new[ALLOCATOR_TLS], old[ALLOCATOR_TLS], days=2470)
    assert new[LOGINS["agent"]]["ca.crt"] == new[NATS_TLS]["ca.crt"]


@pytest.mark.parametrize("key", ["tls.crt", "tls.key"])
def test_a_damaged_or_mismatched_pair_is_replaced(key):
    first = run()
    for wrong in (b"", b"damaged", first[NATS_TLS][key]):
        mended = run(first | {ALLOCATOR_TLS: first[ALLOCATOR_TLS] | {key: wrong}})
        assert changed(first, mended) == {ALLOCATOR_TLS}
        assert verify(mended[ALLOCATOR_TLS], first[ALLOCATOR_TLS], days=1)


def test_secrets_restored_into_another_namespace_get_its_names():
    moved = run(run(), namespace="other")[ALLOCATOR_TLS]
    assert verify(moved, moved, days=1, host="gpubus-allocator.other.svc")


def test_ones_own_secrets_are_only_read():
    own = ("logins", "nats-tls", "allocator-tls")
    given = {name: {} for name in SECRETS} | {ALLOCATOR_TLS: {"ca.crt": b"theirs"}}
    given |= {name: {"password": b"typed\r\n", "ca.crt": b"theirs"} for name in LOGINS.values()}
    after = run(given, own=own)
    assert changed(given, after) == {NATS_USERS}
    assert b'"password": "typed"' in after[NATS_USERS]["users.conf"]
    with pytest.raises(UserError, match="gpubus/gpubus-login-viewer has no password"):
        run(given | {LOGINS["viewer"]: {"ca.crt": b"theirs"}}, own=own)
