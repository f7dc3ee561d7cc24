"""Checks of the API server, our rights there, and the webhook."""

import asyncio
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from gpubus.base.errors import UserError
from gpubus.kube.client import ApiError, Kube, connect_kube, has_cluster
from gpubus.kube.lease import own_namespace
from gpubus.pods.resource_names import MIG_PREFIX
from gpubus_allocator.admission.routing import DEFAULT, DIRECT, EXTENDED
from gpubus_cli.doctor.finding import Finding
from gpubus_cli.doctor.rights import DRA_RIGHTS, RIGHTS, Right

_OLDEST_KUBERNETES = (1, 34)
_ANSWER_SECONDS = 5
_REVIEWS = "/apis/authorization.k8s.io/v1"
_AS_ADMINISTRATOR = "give --kubeconfig with an administrator's login."
_TRIAL_POD = {
    "metadata": {"generateName": "gpubus-doctor-"},
    "spec": {
        "containers": [
            {
                "name": "trial",
                "image": "registry.k8s.io/pause:3.10",
                # Unlike the GPU resource, this one cannot be renamed.
                "resources": {"limits": {f"{MIG_PREFIX}1g.5gb": "1"}},
                # What Pod Security's strictest level asks.
                "securityContext": {
                    "runAsNonRoot": True,
                    "allowPrivilegeEscalation": False,
                    "capabilities": {"drop": ["ALL"]},
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
            }
        ]
    },
}


async def check_cluster(kubeconfig: Path | None, namespace: str, *, dra: bool) -> list[Finding]:
    if not has_cluster(kubeconfig):
        how = "give --kubeconfig; ~/.kube/config is never used unasked."
        names = "api-server", "rights", "webhook"
        return [Finding(name, "skipped", "No cluster was named.", how) for name in names]
    try:
        async with connect_kube(kubeconfig) as kube:
            async with asyncio.timeout(_ANSWER_SECONDS):
                version = (await _call(kube, "/version"))["gitVersion"]
                me = await _call(kube, "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
            user = me["status"]["userInfo"]["username"]
            rights = await _rights(kube, user, dra)
            return [judge_version(version, user), *rights, await _webhook(kube, namespace)]
    except (UserError, ApiError, TimeoutError, msgspec.DecodeError) as error:
        cause = str(error) or f"no answer within {_ANSWER_SECONDS} s"
        fix = "check the server's address and the login, as with `kubectl auth whoami`."
        return [
            Finding("api-server", "failed", f"It cannot be used: {cause}.", fix),
            *(Finding(name, "skipped", "Needs the API server.") for name in ("rights", "webhook")),
        ]


def judge_version(version: str, user: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_KUBERNETES:
        fix = "upgrade to {}.{} or later.".format(*_OLDEST_KUBERNETES)
        return Finding("api-server", "failed", f"Kubernetes {version} is too old.", fix)
    return Finding("api-server", "ok", f"Kubernetes {version} knows us as {user}.")


async def _rights(kube: Kube, user: str, dra: bool) -> list[Finding]:
    """In a service's pod, its own. Elsewhere the chart's accounts' or, with none, this login's."""
    own_account = user.rpartition(":")[2]
    findings = []
    for account in [own_account] if own_account in RIGHTS else RIGHTS:
        rights = RIGHTS[account] + (DRA_RIGHTS.get(account, ()) if dra else ())
        who, subject, namespace = user, {}, own_namespace()
        try:
            if account == own_account:
                namespace = user.split(":")[-2] if ":" in user else namespace
            elif home := await _namespace_of(kube, account):
                who, namespace = f"{home}/{account}", home
                groups = ["authenticated", "serviceaccounts", f"serviceaccounts:{home}"]
                subject = {
                    "user": f"system:serviceaccount:{home}:{account}",
                    "groups": [f"system:{group}" for group in groups],
                }
            answers = await asyncio.gather(*(_may(kube, subject, r, namespace) for r in rights))
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            why = f"{user} may not look up the rights of {account}."
            findings.append(Finding("rights", "skipped", why, _AS_ADMINISTRATOR))
            continue
        service = account.removeprefix("gpubus-")
        if denied := [str(right) for right, may in zip(rights, answers, strict=True) if not may]:
            problem = f"The {service} needs to {', '.join(denied)}; {who} may not."
            fix = (
                f"run `helm upgrade` to restore the roles named {account}, and bind them to {who}."
            )
            findings.append(Finding("rights", "failed", problem, fix))
        else:
            findings.append(Finding("rights", "ok", f"{who} may do all that the {service} does."))
    return findings


async def _namespace_of(kube: Kube, account: str) -> str | None:
    try:
        found = await _call(
            kube, "/api/v1/serviceaccounts", fieldSelector=f"metadata.name={account}"
        )
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None
    return next((one["metadata"]["namespace"] for one in found["items"]), None)


async def _may(kube: Kube, subject: dict[str, Any], right: Right, namespace: str) -> bool:
    resource, _, subresource = right.resource.partition("/")
    attributes = {
        "verb": right.verb,
        "group": right.group,
        "resource": resource,
        "subresource": subresource,
        "name": right.name,
        "namespace": namespace if right.own_namespace else "",
    }
    path = f"{_REVIEWS}/{'' if subject else 'self'}subjectaccessreviews"
    review = await _call(kube, path, {"spec": {"resourceAttributes": attributes} | subject})
    return bool(review["status"]["allowed"])


async def _webhook(kube: Kube, namespace: str) -> Finding:
    try:
        pod = await _call(kube, f"/api/v1/namespaces/{namespace}/pods", _TRIAL_POD, dryRun="All")
    except ApiError as error:
        if "failed calling webhook" in str(error) or error.status == 0:
            fix = (
                "see that the allocator is ready and that the API server can reach it; "
                "for a certificate error, run `helm upgrade`."
            )
            return Finding(
                "webhook", "failed", f"Pods that ask for a GPU are refused: {error}.", fix
            )
        how = "give --kubeconfig and --namespace with which you can create pods."
        return Finding("webhook", "skipped", f"A trial pod was refused: {error}.", how)
    scheduler = pod["spec"]["schedulerName"]
    if scheduler in (DIRECT, EXTENDED):
        return Finding("webhook", "ok", f"A GPU pod in {namespace} is sent to {scheduler}.")
    fix = (
        "install the chart, add the namespace to admission.namespaces, and remove its label "
        "hami.io/webhook=ignore."
        if scheduler == DEFAULT
        else "keep the other webhook out of this namespace."
    )
    return Finding("webhook", "failed", f"A GPU pod in {namespace} is left to {scheduler}.", fix)


async def _call(kube: Kube, path: str, body: object = None, **query: str) -> Any:
    method = "GET" if body is None else "POST"
    return msgspec.json.decode(await kube.request(method, path, body, query=query))
