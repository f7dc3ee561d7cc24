"""The dashboard in Chromium."""

import os
import re

import pytest
import urllib3
from playwright.sync_api import expect

from gpubus.base.errors import UserError
from tests.allocator.builders import card, node, pod, quota, write_fleet
from tests.allocator.site import Site
from tests.allocator.story import mig_card
from tests.cli.cable import Cable
from tests.cli.services import READY, Services
from tests.cli.test_status import publish_odd_cards
from tests.rig import free_port
from tests.rig.browser import chromium
from tests.rig.nats import SecureNats

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    """Fails the test on a script error, a breach of the policy, or a request to another host."""
    try:
        with chromium() as browser:
            page, faults = browser.new_page(), []
            page.on("pageerror", faults.append)
            page.on("dialog", faults.append)
            page.on("console", lambda m: "net::ERR" in m.text or faults.append(m.text))
            page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
            yield page
            assert faults == []
    except UserError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no Chromium: {error}")


def start_dashboard(gpubus, *flags, env=None):
    port = free_port()
    process = gpubus.start("dashboard", "--port", port, *flags, env=env)
    process.wait_for_output(READY)
    return process, f"http://127.0.0.1:{port}"


def test_a_viewer_sees_pods_and_faults_as_they_happen(gpubus, tmp_path, page):
    with SecureNats(tmp_path) as nats:
        gpubus.env |= nats.env("operator")
        cards = card("GPU-a", model=MARKUP, replicas=4), card("GPU-b", replicas=4)
        services = Services(gpubus, node("n", *cards), env_of=nats.env)
        services.inject("n", "GPU-a", 13)
        dashboard, url = start_dashboard(gpubus, env=nats.env("viewer"))
        page.goto(url)
        first = page.locator(".card[data-key=GPU-a]")
        expect(first).to_contain_text("✓ healthy")
        expect(page.locator("#feed")).to_contain_text("Xid 13")

        pinned = {"nvidia.com/use-gpuuuid": "GPU-a"}
        services.submit(pod("web", mib=12288, cores=30, annotations=pinned), pod("big", gpu=2))
        expect(first).to_contain_text("default/web")
        expect(first).to_contain_text("12/23 GiB")
        expect(first.locator(".device")).to_have_count(4)
        expect(first.locator(".device.booked")).to_have_count(1)
        expect(page.locator("#waiting")).to_contain_text(
            re.compile("default/big.*needs 2 whole cards")
        )
        tab(page, "Events")
        expect(page.locator("#feed")).to_contain_text("default/web✓ placed")
        page.go_back()

        first.focus()
        services.inject("n", "GPU-a", 79)
        expect(first).to_contain_text("✕ unhealthy")
        expect(page).to_have_title("1 unhealthy · Fleet · gpubus")
        mark = "device => getComputedStyle(device, '::after').content"
        assert first.locator(".device").last.evaluate(mark) == '"✕"'
        expect(page.locator(".card[data-key=GPU-b]")).to_contain_text("✓ healthy")

        page.keyboard.press("Enter")  # The redrawn card has kept the focus.
        details = page.get_by_role("dialog")
        expect(details).to_contain_text("12,288 MiB, 30% of the cores: GPU-a::0")
        expect(details.locator("ul").last.locator("li")).to_contain_text(["Xid 79", "Xid 13"])
        gpubus.run("hold", "--node", "n", "--gpu", "GPU-a", "--reason", f"{MARKUP} ticket")
        expect(details).to_contain_text(f"{MARKUP} ticket")
        expect(page.locator("#nodes h2")).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(1)  # the logo
        page.keyboard.press("Escape")
        assert "Permissions Violation" not in nats.servers[0].output

        problem = page.get_by_role("alert")
        services.allocator.kill()
        expect(problem).to_contain_text("the allocator did not answer")
        nats.servers[0].kill()
        expect(problem).to_contain_text("cannot reach NATS")
        nats.servers[0].start()
        services.allocator.start()
        expect(problem).to_have_count(0)
        expect(first).to_contain_text("default/web")
        assert dashboard.stop() == 0
        expect(problem).to_contain_text("server does not answer")
        expect(page.locator("body.stale")).to_be_attached()


def tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def tile(page, uuid):
    return page.locator(f"#nodes .card[data-key={uuid}]")


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_thousand_nodes_by_mouse_and_by_keyboard(large_fleet, page):
    dashboard, url = start_dashboard(large_fleet.gpubus)
    page.goto(url)
    expect(page.locator("#totals")).to_contain_text("7,988 healthy cards✕ 12 unhealthy")
    expect(page.locator("#totals")).to_contain_text("100 pods placed")
    expect(page.locator("#map .device")).to_have_count(1000)
    nodes = page.locator("#nodes article")
    expect(nodes).to_have_count(30)
    expect(nodes.first).to_contain_text("l4-880")
    assert page.evaluate("document.querySelectorAll('*').length") < 10_000
    stops = "[...document.querySelectorAll('a, input')].filter((one) => one.tabIndex >= 0).length"
    assert page.evaluate(stops) < 20
    tiles = page.locator("#nodes .card")
    tiles.first.focus()
    page.keyboard.press("ArrowRight")
    expect(tiles.nth(1)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="See all events")).to_be_focused()

    page.get_by_role("link", name="Next").click()
    expect(page.locator("#range")).to_contain_text("Nodes 31 to 60 of 1,000")
    page.reload()
    expect(page.locator("#range")).to_contain_text("Nodes 31 to 60 of 1,000")
    page.get_by_role("link", name="Problems only").click()
    expect(nodes).to_have_count(12)
    page.go_back()
    page.locator("#map [data-key=l4-1]").click()  # With it begin the names of 110 others.
    expect(nodes).to_have_count(1)
    expect(nodes.locator("h2")).to_contain_text("l4-1 8")
    search = page.get_by_label("Search")
    search.fill("DEFAULT/p99")
    expect(page.locator(".card.marked")).to_contain_text(["default/p99"])
    search.fill("no such thing")
    expect(page.locator("#nodes")).to_have_text("No node matches.")
    page.go_back()
    expect(search).to_have_value("")
    dashboard.kill()


def test_searches_histories_repairs_and_addresses_on_a_phone(nats, gpubus, page):
    services = Services(gpubus, node("n", card("GPU-a"), card("GPU-b"), mig_card("GPU-m", 40, 40)))
    on = "nvidia.com/use-gpuuuid"
    services.submit(
        pod("whole", gpu=1, annotations={on: "GPU-a"}),
        pod("part", mib=10752, annotations={on: "GPU-b"}),
        *(pod(f"late-{n}", gpu=2, namespace="team") for n in range(290)),
    )
    services.inject("n", "GPU-m", 48, "--gi", 0)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(start_dashboard(gpubus)[1])
    expect(tile(page, "GPU-a").locator(".device.booked")).to_have_count(10)
    expect(tile(page, "GPU-b").locator(".device.free")).to_have_count(9)
    (line,) = (one for one in gpubus.run("status").stdout.splitlines() if "GPU-b " in one)
    expect(tile(page, "GPU-b")).to_contain_text(f"Memory{line.split()[3]} GiB")

    search, marked = page.get_by_label("Search"), page.locator(".card.marked code")
    search.fill("team/late-289")
    expect(page.locator("#waiting")).to_contain_text(re.compile("late-289.*needs 2 whole cards"))
    expect(page.locator("#waiting")).to_be_in_viewport()
    page.get_by_role("link", name="team/late-289").click()
    details = page.get_by_role("dialog")
    expect(details).to_contain_text("It fits on n once these 2 pods end")
    page.go_back()
    expect(details).to_be_hidden()
    for text, found in {
        "default/part": ["GPU-b"],
        "NVIDIA  L4": ["GPU-a", "GPU-b"],
        "GPU-a::3": ["GPU-a"],
    }.items():
        search.fill(text)
        expect(marked).to_have_text(found)
    page.reload()
    expect(search).to_have_value("GPU-a::3")
    expect(page.locator(".device.marked")).to_have_count(1)

    tile(page, "MIG-GPU-m0").click()
    expect(page.locator("#history")).to_contain_text("Xid 48")
    page.get_by_role("button", name="Close").click()
    tile(page, "MIG-GPU-m1").click()
    page.reload()
    expect(details.locator("h2")).to_have_text("MIG-GPU-m1 ✓ healthy")
    expect(page.locator("#history")).to_have_text("Nothing is recorded of this card.")
    page.keyboard.press("Escape")

    search.fill("")
    gpubus.run("hold", "--gpu", "GPU-b", "--reason", "https://tickets.example/" + "x" * 200)
    expect(tile(page, "GPU-b")).to_contain_text("xxxx")
    assert tile(page, "GPU-b").evaluate("tile => tile.scrollWidth <= tile.clientWidth")
    assert not scrolls_sideways(page)
    for name, panel, text in (
        ("Waiting", "#range", "1 to 50 of 290"),
        ("Capacity", "#namespaces", "team"),
        ("Repairs", "#repairs-held", "default/part"),
        ("Events", "#feed", "xxxx"),
    ):
        expect(page.locator("#tabs a", has_text=name)).to_be_in_viewport(ratio=1)
        tab(page, name)
        expect(page.locator(panel)).to_contain_text(text)
        assert not scrolls_sideways(page)
    page.go_back()
    expect(page.locator("#repairs-faulty")).to_contain_text("gpubus repair --gpu GPU-m")
    gpubus.run("repair", "--gpu", "GPU-m", "--no-wait", "--rehearse", "busy")
    expect(page.locator("#repairs-repairing [aria-current=step]")).to_have_text("releasing")
    gpubus.run("repair", "--gpu", "GPU-m", "--cancel")
    expect(page.locator("#repairs-ended li")).to_have_count(1)
    tab(page, "Capacity")
    expect(page.locator("#namespaces h2")).to_contain_text("simulated use")
    expect(page.locator("[data-key=default] [data-label='Memory used']")).to_contain_text("GiB")


def test_outages_leave_nothing_old_or_unknown_as_fact(nats, gpubus, page):
    kept = node("kept", card("GPU-a"))
    services = Services(gpubus, kept, node("gone", card("GPU-g")))
    services.submit(pod("web", mib=1024, annotations={"nvidia.com/use-gpuuuid": "GPU-a"}))
    services.allocator.kill()
    problem, first = page.get_by_role("alert"), tile(page, "GPU-a")
    with Cable(nats.port) as cable:
        page.goto(start_dashboard(gpubus, env={"GPUBUS_NATS_URL": cable.url})[1])
        expect(problem).to_contain_text("Pods and bookings are not known")
        expect(first).to_contain_text("?/23 GiB")
        expect(page.locator("#totals")).to_contain_text("? pods placed? pods waiting")
        expect(first.locator(".device.free")).to_have_count(0)
        first.click()
        expect(page.get_by_role("dialog")).to_contain_text("PodsNot known")
        page.keyboard.press("Escape")
        services.allocator.start()
        expect(first).to_contain_text("default/web")

        cable.cut()
        expect(problem).to_contain_text("cannot reach NATS")
        expect(page.locator("body.stale")).to_be_attached()
        expect(first).to_contain_text("pods not known")
        for xid in (13, 31, 13):
            services.inject("kept", "GPU-a", xid)
        cable.mend()
        expect(page.locator("#feed li")).to_contain_text(["(2 times)", "Xid 31"])
        expect(page.locator("body.stale")).to_have_count(0)

        services.agent.kill()
        services.health.kill()
        nats.restart(wipe=True)
        health = gpubus.start("health", "--silence-seconds", 8)
        gpubus.start("node-agent", "--fleet", write_fleet(gpubus.folder / "fewer.json", [kept]))
        expect(problem).to_contain_text("without 1 node, which no agent has reported since: gone.")
        expect(page.locator("#nodes article")).to_have_count(1)
        expect(first).to_contain_text("✓ healthy")

        health.kill()
        expect(problem).to_contain_text("Health has stopped confirming")
        expect(first).to_contain_text("? unknown")
        expect(page.locator("#totals")).to_contain_text("0 cards free")


def test_a_cluster_with_a_cordon_a_quota_and_a_gang(cluster, nats, gpubus, tmp_path, page):
    site = Site(cluster, gpubus, tmp_path)
    site.start(node("open", card("GPU-a"), card("GPU-b")), node("shut", card("GPU-c")))
    cluster.patch("Node", "shut", {"spec": {"unschedulable": True}})
    cluster.create(quota(mib=81920))
    gang = {"labels": {"gpubus.dev/gang": "train"}, "annotations": {"gpubus.dev/gang-size": "3"}}
    site.create(pod("web", mib=8192), *(pod(f"rank-{n}", gpu=1, **gang) for n in range(2)))
    page.goto(start_dashboard(gpubus)[1])
    expect(page.locator("[data-key=shut]")).to_contain_text("Takes no pods: it is cordoned.")
    tab(page, "Capacity")
    cells = ["L4", "3", "3", "1", "1", "39 GiB", "23 GiB", "8/70 GiB"]
    expect(page.locator("#models td")).to_have_text(cells)
    expect(page.locator("#namespaces")).to_contain_text("limits.nvidia.com/gpumem8/80 GiB")
    tab(page, "Waiting")
    expect(page.locator("#waiting")).to_contain_text("gang default/train")
    expect(page.locator("#waiting")).to_contain_text("2 waiting, 0 placed, 3 needed to start")

    lines = [" ".join(line.split()) for line in gpubus.run("status").stdout.splitlines()]
    assert "Takes no pods: it is cordoned." in lines
    assert "default 1 2 8 0% limits.nvidia.com/gpumem 8/80 GiB" in lines
    assert lines[-3:-1] == [
        "3 cards on 2 nodes (1 cordoned): 3 healthy.",
        "8 of 70 GiB booked. Free: 39 GiB, with 1 whole card.",
    ]


def test_only_known_hosts_get_in_and_nothing_can_be_changed(gpubus):
    _, url = start_dashboard(gpubus, "--allowed-hosts", "GPUs.example.com")

    def ask(path="/api/fleet", method="GET", host="localhost:1"):
        return urllib3.request(method, url + path, headers={"Host": host}, retries=False)

    known = ["localhost", "127.0.0.1:8080", "[::1]:80", "gpus.example.com"]
    assert [ask(host=host).status for host in known] == [200] * 4
    unknown = ["other.example", "127.0.0.1.other.example", "localhost.other.example", "[", "a:b"]
    assert [ask(host=host).status for host in unknown] == [421] * 5
    assert ask(method="POST").status == 405
    assert ask("/../server.py").status == ask("/index.html").status == 404
    assert ask("/api/fleet?page=" + "9" * 5000).json()["view"]["paging"]["page"] == 1
    assert "cannot reach NATS" in ask().json()["problems"][0]
    for path in ("/", "/missing"):
        policy = ask(path).headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy

    second = gpubus.run("dashboard", "--port", url.rpartition(":")[2], check=False)
    assert second.returncode == 1 and "cannot listen on 127.0.0.1" in second.stderr


def test_degraded_and_unusable_cards_and_verdicts_that_expire(nats, gpubus, page):
    publish_odd_cards(nats.url)
    page.goto(start_dashboard(gpubus)[1])
    expect(page.locator(".card[data-key=GPU-slow]")).to_contain_text("! degraded")
    expect(page.locator(".card[data-key=GPU-slow]")).to_contain_text("Its PCIe link is x4.")
    expect(page.locator(".card[data-key=GPU-empty]")).to_contain_text("has no instance")
    expect(page.locator("#nodes")).to_contain_text("RmInitAdapter failed.")
    expect(page.locator("#nodes")).to_contain_text("Takes no pods: no driver is loaded.")

    publish_odd_cards(nats.url, confirmed_seconds=0.5)
    expect(page.locator(".card[data-key=GPU-slow]")).to_contain_text("? unknown")
    expect(page.locator("#problem")).to_contain_text("Health has stopped confirming")
    publish_odd_cards(nats.url, confirmed_seconds=600)
    expect(page.locator(".card[data-key=GPU-slow]")).to_contain_text("! degraded")
