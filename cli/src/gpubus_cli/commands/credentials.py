"""`gpubus credentials`: fills the Helm chart's Secrets, and keeps them fresh."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import structlog
from msgspec import field

from gpubus.base.errors import UserError
from gpubus.base.settings import Settings, about
from gpubus.kube.client import MERGE_PATCH, STRATEGIC_PATCH, ApiError, connect_kube, has_cluster
from gpubus.kube.lease import own_namespace
from gpubus.kube.objects import Object
from gpubus.roles import ROLES, authorization_config
from gpubus_cli.install.certificates import Pair, authority, leaf

log = structlog.get_logger()

Data = dict[str, bytes]
Group = Literal["logins", "nats-tls", "allocator-tls"]

AUTHORITIES = "gpubus-authorities"
NATS_TLS = "gpubus-nats-tls"
NATS_USERS = "gpubus-nats-users"
ALLOCATOR_TLS = "gpubus-allocator-tls"
SCHEDULER_TLS = "gpubus-scheduler-tls"
LOGINS = {role: f"gpubus-login-{role}" for role in ROLES}
SECRETS = (AUTHORITIES, NATS_TLS, ALLOCATOR_TLS, SCHEDULER_TLS, *LOGINS.values(), NATS_USERS)

_WEBHOOK = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpubus"
_HOOKS = ("pods.gpubus.dev", "hide-devices.gpubus.dev")


class CredentialsSettings(Settings, frozen=True, kw_only=True):
    kubeconfig: Annotated[Path | None, about("For use outside a pod.")] = None
    namespace: Annotated[str | None, about("The chart's namespace. Default: the pod's.")] = None
    own_secrets: Annotated[
        tuple[Group, ...], about("Only read these: logins, nats-tls, allocator-tls.")
    ] = ()


class _Secret(Object, frozen=True):
    data: Data = field(default_factory=dict)


async def credentials(options: CredentialsSettings) -> None:
    """Make or renew the passwords and certificates of a Helm installation.

    The chart runs this as a Job. It changes only what is missing, damaged or near its end.
    """
    if not has_cluster(options.kubeconfig):
        raise UserError("this needs a cluster: give --kubeconfig")
    namespace = options.namespace or own_namespace()
    folder = f"/api/v1/namespaces/{namespace}/secrets"
    try:
        async with connect_kube(options.kubeconfig) as kube:
            found = {name: await kube.get(f"{folder}/{name}", _Secret) for name in SECRETS}
            current = {name: secret.data for name, secret in found.items()}
            wanted = wanted_secrets(current, namespace, options.own_secrets, datetime.now(UTC))
            for name in SECRETS:
                if wanted[name] != current[name]:
                    # With the version, the second of two runs at once stops at its first write.
                    version = {"resourceVersion": found[name].metadata.resource_version}
                    patch = {"metadata": version, "data": wanted[name]}
                    await kube.request("PATCH", f"{folder}/{name}", patch, content_type=MERGE_PATCH)
                    log.info("written", secret=name)
            trust = {"caBundle": wanted[ALLOCATOR_TLS]["ca.crt"]}
            webhooks = {"webhooks": [{"name": name, "clientConfig": trust} for name in _HOOKS]}
            await kube.request("PATCH", _WEBHOOK, webhooks, content_type=STRATEGIC_PATCH)
    except ApiError as error:
        raise UserError(f"in the namespace {namespace}: {error}") from error
    log.info("credentials are in order")


def wanted_secrets(
    current: Mapping[str, Data], namespace: str, own: tuple[Group, ...], now: datetime
) -> dict[str, Data]:
    wanted = {name: dict(current[name]) for name in SECRETS}

    def issue(secret: str, by: str, *hosts: str) -> None:
        signer = _keep(wanted[AUTHORITIES], by, authority(_pair(wanted[AUTHORITIES], by), by, now))
        pair = leaf(_pair(wanted[secret], "tls"), signer, secret.removesuffix("-tls"), hosts, now)
        _keep(wanted[secret], "tls", pair)
        wanted[secret]["ca.crt"] = signer.cert

    def need(secret: str, key: str) -> bytes:
        if not wanted[secret].get(key, b"").strip():
            raise UserError(f"the Secret {namespace}/{secret} has no {key}")
        return wanted[secret][key]

    if "nats-tls" not in own:
        service = f"gpubus-nats.{namespace}.svc"
        # The last two are for `kubectl port-forward`.
        issue(NATS_TLS, "gpubus-bus", service, f"*.{service}", "localhost", "127.0.0.1")
    if "allocator-tls" not in own:
        # The extender accepts whatever this authority signs, so it signs nothing else.
        issue(ALLOCATOR_TLS, "gpubus-scheduling", f"gpubus-allocator.{namespace}.svc")
        issue(SCHEDULER_TLS, "gpubus-scheduling")
    need(ALLOCATOR_TLS, "ca.crt")
    passwords = {}
    for role, secret in LOGINS.items():
        if "logins" not in own:
            password = wanted[secret].get("password") or secrets.token_hex(24).encode()
            trusted = need(NATS_TLS, "ca.crt")
            wanted[secret] |= {"username": role.encode(), "password": password, "ca.crt": trusted}
        need(secret, "ca.crt")
        passwords[role] = need(secret, "password").decode().strip()
    wanted[NATS_USERS]["users.conf"] = authorization_config(passwords).encode()
    return wanted


def _pair(data: Data, stem: str) -> Pair:
    return Pair(data.get(f"{stem}.crt", b""), data.get(f"{stem}.key", b""))


def _keep(data: Data, stem: str, pair: Pair) -> Pair:
    data[f"{stem}.crt"], data[f"{stem}.key"] = pair
    return pair
