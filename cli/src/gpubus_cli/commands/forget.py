"""`gpubus forget`."""

from typing import Annotated

from gpubus.base.settings import BusSettings, Output, about
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus.protocol.health import WHO, Forget, Forgotten
from gpubus_cli.output.render import print_json, printable


class ForgetSettings(BusSettings, frozen=True, kw_only=True):
    node: Annotated[str, about("The node's name.", min_length=1)]
    output: Output = "table"


async def forget(settings: ForgetSettings) -> None:
    """Retire a node that is gone for good, from the status, the metrics and the alerts.

    Its cards' faults and holds are remembered by UUID, in case they return. In a cluster this
    happens by itself when the Node is deleted.
    """
    async with connect(settings, "gpubus-forget") as bus:
        forgotten = await bus.ask(subjects.FORGET(), Forget(node=settings.node), Forgotten, WHO)
    if settings.output == "json":
        print_json(forgotten)
        return
    print(printable(f"Forgot {forgotten.node}."))
    for gpu in forgotten.remembered:
        print(printable(f"{gpu} is still out of service if it returns."))
