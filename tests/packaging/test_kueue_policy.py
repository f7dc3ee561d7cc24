"""What the chart refuses for Kueue's sake. The API server alone enforces it."""

from tests.allocator.builders import container, pod
from tests.peers.test_kueue import install_policy, job, plain
from tests.rig import wait_until
from tests.rig.api import ApiError

SHARE = "gpubus.dev/share"


def refusal(cluster, manifest):
    try:
        cluster.create(manifest, dryRun="All")
    except ApiError as error:
        return str(error)
    return ""


def test_what_kueue_would_miscount_is_refused_with_the_form_to_use(cluster):
    install_policy(cluster, "memory")
    wait_until(lambda: "6144 for 6Gi" in refusal(cluster, job("j", mib="6Gi")))
    for manifest, advice in (
        (job("j", gpu=1, mib=6144), "with nvidia.com/gpumem alone"),
        (job("j", percent=50), "size in MiB"),
        (job("j", gpu=1, cores=50), "size in MiB"),
        (job("j", init=[container("first", mib="1Gi")], gpu=1), "plain number"),
        (plain("p", mib=6144, resources={SHARE: 2}), "a share of one card"),
    ):
        assert advice in refusal(cluster, manifest)
    for manifest in (
        job("j", mib=6144),
        job("j", mib="10k", cores=30),
        job("j", gpu=8),
        job("j"),
        plain("p", mib=6144, resources={SHARE: 1}),
        pod("not-queued", gpu=2, mib="6Gi"),
    ):
        assert refusal(cluster, manifest) == ""


def test_a_share_cannot_slip_past_a_quota_of_cards(cluster):
    install_policy(cluster, "cards")
    wait_until(lambda: "nvidia.com/gpu: 1 beside" in refusal(cluster, job("j", mib=6144)))
    assert refusal(cluster, job("j", gpu=1, mib="6Gi")) == ""
    assert refusal(cluster, plain("p", percent=50, resources={SHARE: 1})) == ""
