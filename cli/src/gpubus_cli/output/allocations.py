"""What became of pods, as `plan`, `submit` and `release` print it."""

from collections import Counter
from collections.abc import Sequence

from gpubus.protocol.allocations import Allocation
from gpubus_cli.output.render import counted, note, print_json, print_table

_PODS_AT_A_GLANCE = 20


def print_allocations(allocations: Sequence[Allocation], output: str) -> None:
    if not allocations:
        note("The files hold no pod, and no object that would make one.")
    if output == "json":
        print_json({"pods": allocations})
    elif allocations:
        _print_table(allocations)


def _print_table(allocations: Sequence[Allocation]) -> None:
    print_table(
        ("POD", "STATUS", "NODE", "DETAIL"),
        (
            (
                f"{one.namespace}/{one.name}",
                one.status,
                one.node or "-",
                one.message.removeprefix(f"on {one.node}: "),
            )
            for one in allocations
        ),
    )
    if len(allocations) > _PODS_AT_A_GLANCE:
        counts = Counter(one.status for one in allocations).items()
        note(f"{counted(len(allocations), 'pod')}: {', '.join(f'{n} {s}' for s, n in counts)}.")
