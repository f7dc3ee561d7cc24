"""`gpubus submit` and `gpubus release`: pod events without a cluster."""

from collections.abc import Coroutine, Iterator, Sequence
from typing import Annotated, Any

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus.bus.connection import Bus, connect
from gpubus.kube.objects import Pod
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import WHO, Allocations, PodName, Submission
from gpubus.protocol.messages import encode
from gpubus_cli.manifests import ManifestFiles, read_manifests
from gpubus_cli.output.allocations import print_allocations
from gpubus_cli.output.render import note, with_progress

# Both a request and its answer must fit NATS's 1 MiB.
MAX_POD_BYTES = 256 * 1024
_PODS_PER_REQUEST = 25

PodArgument = Annotated[str, about("The pod.", positional="NS/POD")]


class SubmitSettings(Settings, frozen=True, kw_only=True):
    manifests: ManifestFiles
    bus: BusSettings = BusSettings()
    output: Output = "table"


class ReleaseSettings(Settings, frozen=True, kw_only=True):
    pod: PodArgument
    bus: BusSettings = BusSettings()
    output: Output = "table"


def submit(options: SubmitSettings) -> Coroutine[Any, Any, None]:
    """Send pods to an allocator that has no cluster.

    PODS are read as by `gpubus plan`. A pending pod stays queued, and is placed when room appears.
    """
    # Before the event loop, which would hold back Ctrl-C while standard input is read.
    manifests = read_manifests(options.manifests)
    for item in manifests.others:
        if item.kind != "PriorityClass":
            note(f"skipped {item.kind} {item.object.metadata.name}: it needs a cluster, or `plan`")
    if manifests.daemon_sets:
        note("skipped the DaemonSets: they need a cluster, or `plan`")
    pods = [pod for pod in manifests.pods if pod.metadata.uid not in manifests.daemon_sets]

    async def send() -> None:
        async with connect(options.bus, "submit") as bus:
            print_allocations(await submit_pods(bus, pods), options.output)

    return send()


async def release(options: ReleaseSettings) -> None:
    """Free a submitted pod's devices, or take a pending one out of the queue."""
    async with connect(options.bus, "release") as bus:
        released = await bus.ask(subjects.RELEASE(), pod_name(options.pod), Allocation, WHO)
    print_allocations([released], options.output)


def pod_name(text: str) -> PodName:
    namespace, _, name = text.strip().rpartition("/")
    if not name or "/" in namespace:
        raise UserError(f"{text!r}: write a pod as NAMESPACE/NAME, or in `default` as NAME")
    return PodName(namespace=namespace or "default", name=name)


async def submit_pods(bus: Bus, pods: Sequence[Pod]) -> list[Allocation]:
    allocations: list[Allocation] = []
    batches = list(_batches(pods))  # so that an oversized pod stops all before any is sent
    for batch in with_progress(batches, "Sending batches of pods", len(batches)):
        answer = await bus.ask(subjects.SUBMIT(), Submission(pods=batch), Allocations, WHO)
        allocations += answer.pods
    return allocations


def _batches(pods: Sequence[Pod]) -> Iterator[tuple[Pod, ...]]:
    batch: list[Pod] = []
    batch_bytes = 0
    for pod in pods:
        size = len(encode(pod))
        if size > MAX_POD_BYTES:
            raise UserError(f"{pod.key} takes {size} bytes; the limit is {MAX_POD_BYTES}")
        if len(batch) == _PODS_PER_REQUEST or batch_bytes + size > MAX_POD_BYTES:
            yield tuple(batch)
            batch, batch_bytes = [], 0
        batch.append(pod)
        batch_bytes += size
    if batch:
        yield tuple(batch)
