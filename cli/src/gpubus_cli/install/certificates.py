"""Private certificate authorities and what they issue, as PEM. No I/O."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFETIME = timedelta(days=3650)
LEAF_LIFETIME = timedelta(days=90)
_RENEW_WITH_LEFT = 1 / 3
_CLOCK_SKEW = timedelta(hours=1)

_Key = ec.EllipticCurvePrivateKey


class Pair(NamedTuple):
    cert: bytes
    key: bytes


def authority(current: Pair, name: str, now: datetime) -> Pair:
    """`current` while it is good. A renewal keeps the key, so nobody must switch at once."""
    cert, key = _load(current) or (None, _new_key())
    if cert and not _is_due(cert, now):
        return current
    builder = _builder(name, key, now, AUTHORITY_LIFETIME, is_authority=True)
    return _pair(builder.issuer_name(_name(name)).sign(key, hashes.SHA256()), key)


def leaf(current: Pair, issuer: Pair, name: str, hosts: Sequence[str], now: datetime) -> Pair:
    """`current` while it is good. It serves as a client's, and with `hosts` as a server's too."""
    signer = _load(issuer)
    assert signer
    issuer_cert, issuer_key = signer
    names = [_general_name(host) for host in hosts]
    if (loaded := _load(current)) and _still_serves(loaded[0], issuer_cert, names, now):
        return current
    key = _new_key()
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    builder = (
        _builder(name, key, now, LEAF_LIFETIME, is_authority=False)
        .issuer_name(issuer_cert.subject)
        .add_extension(issuer_id, critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return _pair(builder.sign(issuer_key, hashes.SHA256()), key)


def _still_serves(
    cert: x509.Certificate, issuer: x509.Certificate, names: list[x509.GeneralName], now: datetime
) -> bool:
    try:
        cert.verify_directly_issued_by(issuer)
    except (ValueError, InvalidSignature):
        return False
    values = (extension.value for extension in cert.extensions)
    named = [n for value in values if isinstance(value, x509.SubjectAlternativeName) for n in value]
    return named == names and not _is_due(cert, now)


def _is_due(cert: x509.Certificate, now: datetime) -> bool:
    start, end = cert.not_valid_before_utc, cert.not_valid_after_utc
    return not start <= now < end - (end - start) * _RENEW_WITH_LEFT


def _builder(
    name: str, key: _Key, now: datetime, lifetime: timedelta, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(is_authority, 0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _load(pair: Pair) -> tuple[x509.Certificate, _Key] | None:
    """None if a part is missing or damaged, or the two do not belong together."""
    try:
        cert, key = x509.load_pem_x509_certificate(pair.cert), load_pem_private_key(pair.key, None)
    except (ValueError, TypeError):
        return None
    return (cert, key) if isinstance(key, _Key) and key.public_key() == cert.public_key() else None


def _pair(cert: x509.Certificate, key: _Key) -> Pair:
    pem_key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Pair(cert.public_bytes(Encoding.PEM), pem_key)


def _new_key() -> _Key:
    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
