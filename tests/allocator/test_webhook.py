"""The webhook, called over TLS by a real API server."""

import ssl

import pytest
import trustme
import urllib3

from tests.allocator.builders import card, container, node, pod, quota
from tests.rig import wait_until
from tests.rig.api import ApiError


def test_pods_as_hami_users_write_them(site):
    site.start(node("n", card("GPU-a"), {"model": "Ascend910C", "count": 2}))
    site.enable_webhook()
    from_field = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    greedy = {"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": from_field["valueFrom"]}
    manifest = pod(
        "p",
        container("app", mib="4Gi", cpu=1, side="requests") | {"env": [from_field]},
        container("plain") | {"env": [greedy]},
        init=[container("init", mib=10000), container("side", cores=10, mib="512Mi", sidecar=True)],
        annotations={"gpubus.dev/devices": "copied"},
        spec={"schedulerName": "hami-scheduler"},
    )
    pair = pod("pair", container("app", {"huawei.com/Ascend910C": 1}, side="requests"))
    stored, _ = site.create(manifest, pair, scheduler=None)

    app, plain = stored["spec"]["containers"]
    ours = {"gpubus.dev/share": "1", "nvidia.com/gpumem": "4096"}
    assert app["resources"] == {"limits": ours, "requests": ours | {"cpu": "1"}}
    void = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert "valueFrom" in app["env"][0]
    assert app["env"][1:] == plain["env"] == [void]
    assert stored["spec"]["initContainers"][0]["resources"]["limits"]["nvidia.com/gpumem"] == "10k"
    given = {name: some[0]["memory_mib"] for name, some in site.placed("p")["containers"].items()}
    assert given == {"init": 10000, "side": 512, "app": 4096}
    assert len(site.placed("pair")["containers"]["app"]) == 2

    def scheduler_of(manifest):
        return site.cluster.create(manifest, dryRun="All")["spec"]["schedulerName"]

    claim = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}
    assert scheduler_of(pod("q", gpu=1, spec=claim)) == "gpubus-extended"
    assert scheduler_of(pod("q", gpu=1, spec={"schedulerName": "volcano"})) == "volcano"
    assert (
        scheduler_of(pod("q", gpu=1, labels={"hami.io/webhook": "ignore"})) == "default-scheduler"
    )
    assert scheduler_of(pod("q", gpu=0)) == scheduler_of(pod("q")) == "default-scheduler"

    too_large = {"huawei.com/Ascend310P": 1, "huawei.com/Ascend310P-memory": 24577}
    with pytest.raises(
        ApiError, match=r"container app: huawei\.com/Ascend310P-memory is 24577; use"
    ):
        scheduler_of(pod("q", container("app", too_large, side="requests")))

    def over_quota():
        try:
            scheduler_of(pod("q", mib=2001))
        except ApiError as error:
            return str(error)

    site.cluster.create(quota(mib=12000))
    assert "10000 are in use, so at most 2000 would be accepted" in wait_until(over_quota)


def test_bad_requests_block_nothing_and_certificates_are_reloaded(site):
    site.start(node("n", card()))

    def post(ca, body):
        context = ssl.create_default_context()
        ca.configure_trust(context)
        with urllib3.PoolManager(ssl_context=context, retries=False) as http:
            return http.request(
                "POST", f"https://127.0.0.1:{site.webhook_port}/mutate", body=body
            ).status

    bodies = [b"{", b"{", b"[" * 100_000, b'{"request": 1}', b" " * (8 * 2**20 + 1)]
    assert [post(site.ca, body) for body in bodies] == [400, 400, 400, 400, 413]
    assert site.allocator.output.count("Input data was truncated") == 1

    (site.folder / "tls.pem").write_text("half written")
    assert post(site.ca, b"{}") == 400
    site.ca = trustme.CA()
    site.issue_certificate(site.ca)
    site.enable_webhook()
