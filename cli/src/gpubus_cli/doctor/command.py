"""Runs the checks and prints their findings."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import click

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus_cli.doctor.bus import check_bus
from gpubus_cli.doctor.cluster import check_cluster
from gpubus_cli.doctor.finding import Finding
from gpubus_cli.doctor.node import NodeCheckSettings, check_node
from gpubus_cli.output.render import coloured, counted, print_json, wrapped


class DoctorSettings(Settings, frozen=True, kw_only=True):
    bus: BusSettings = BusSettings()
    kubeconfig: Annotated[Path | None, about("The cluster to check. In a pod, its own.")] = None
    namespace: Annotated[
        str,
        about("Where to try the webhook, as a dry run.", short="-n", pattern=r"\A[a-z0-9-]+\Z"),
    ] = "default"
    node: NodeCheckSettings = NodeCheckSettings()
    output: Output = "table"


async def doctor(options: DoctorSettings) -> None:
    """Check the bus, the services, the cluster and this node, and say how to mend what is wrong.

    It changes nothing. The exit status is 1 if a check fails.
    """
    findings, inventories = await check_bus(options.bus)
    dra = any(inventory.delivery.mode == "dra" for inventory in inventories)
    findings += await check_cluster(options.kubeconfig, options.namespace, dra=dra)
    findings += await check_node(options.node, inventories)
    if options.output == "json":
        print_json({"findings": findings})
    else:
        _print(findings)
    if failed := sum(finding.status == "failed" for finding in findings):
        raise UserError(f"{counted(failed, 'check')} failed")


def _print(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings)
    margin = " " * (len("warning") + width + 4)
    for finding, following in zip(findings, [*findings[1:], None], strict=True):
        message = wrapped(finding.message, margin)[len(margin) :]
        click.echo(f"{coloured(finding.status, 7)}  {finding.check:<{width}}  {message}")
        if finding.fix and not (following and following.fix == finding.fix):
            label = "To check" if finding.status == "skipped" else "Fix"
            click.echo(wrapped(f"{label}: {finding.fix}", margin))
    counts = Counter(finding.status for finding in findings)
    click.echo("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
