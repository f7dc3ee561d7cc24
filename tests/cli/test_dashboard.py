"""The dashboard in Chromium."""

import os

import pytest
import urllib3
from playwright.sync_api import expect

from gpubus.base.errors import UserError
from tests.allocator.builders import card, node, pod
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
        first = page.locator(".card[data-uuid=GPU-a]")
        expect(first).to_contain_text("✓ healthy")
        expect(page.locator("#feed")).to_contain_text("Xid 13")

        pinned = {"nvidia.com/use-gpuuuid": "GPU-a"}
        services.submit(pod("web", mib=12288, cores=30, annotations=pinned), pod("big", gpu=2))
        expect(first).to_contain_text("default/web")
        expect(first).to_contain_text("12/23 GiB")
        expect(first.locator(".device")).to_have_count(4)
        expect(first.locator(".device.booked")).to_have_count(1)
        expect(page.locator("#waiting")).to_contain_text("default/bigneeds 2 whole cards")
        expect(page.locator("#feed")).to_contain_text("default/web✓ placed")

        first.focus()
        services.inject("n", "GPU-a", 79)
        expect(first).to_contain_text("✕ unhealthy")
        expect(page).to_have_title("1 unhealthy · gpubus")
        mark = "device => getComputedStyle(device, '::after').content"
        assert first.locator(".device").last.evaluate(mark) == '"✕"'
        expect(page.locator(".card[data-uuid=GPU-b]")).to_contain_text("✓ healthy")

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
        assert dashboard.stop() == 0
        expect(problem).to_contain_text("server does not answer")
        expect(first).to_contain_text("default/web")


def test_a_thousand_nodes(large_fleet, page):
    dashboard, url = start_dashboard(large_fleet.gpubus)
    page.goto(url)
    expect(page.locator("#totals")).to_contain_text("7,988 healthy cards✕ 12 unhealthy")
    expect(page.locator("#totals")).to_contain_text("100 pods placed")
    expect(page.locator("#overview .device")).to_have_count(1000)
    nodes = page.locator("#nodes article")
    expect(nodes).to_have_count(30)
    expect(nodes.first).to_contain_text("l4-880")
    assert page.evaluate("document.querySelectorAll('*').length") < 10_000

    page.get_by_role("button", name="Next").click()
    expect(page.locator("#range")).to_contain_text("Nodes 31 to 60 of 1000")
    page.get_by_label("Problems only").check()
    expect(nodes).to_have_count(12)
    page.get_by_label("Problems only").uncheck()
    page.locator("[data-search=l4-555]").click()
    expect(nodes).to_have_count(1)
    page.get_by_label("Search").fill("DEFAULT/p99")
    expect(nodes).to_contain_text(["default/p99"])
    page.get_by_label("Search").fill("no such thing")
    expect(page.locator("#nodes")).to_have_text("No node matches.")
    dashboard.kill()


def test_only_known_hosts_get_in_and_nothing_can_be_changed(gpubus):
    _, url = start_dashboard(gpubus, "--allowed-hosts", "GPUs.example.com")

    def ask(path="/api/fleet", method="GET", host="localhost:1"):
        return urllib3.request(method, url + path, headers={"Host": host}, retries=False)

    known = ["localhost", "127.0.0.1:8080", "[::1]:80", "gpus.example.com"]
    assert [ask(host=host).status for host in known] == [200] * 4
    unknown = ["other.example", "127.0.0.1.other.example", "localhost.other.example", "[", "a:b"]
    assert [ask(host=host).status for host in unknown] == [421] * 5
    assert ask(method="POST").status == 405
    assert ask("/../server.py").status == ask("/api/card?node=x").status == 404
    assert ask("/api/fleet?page=" + "9" * 5000).json()["paging"]["page"] == 0
    assert "cannot reach NATS" in ask().json()["problem"]
    for path in ("/", "/missing"):
        policy = ask(path).headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy

    second = gpubus.run("dashboard", "--port", url.rpartition(":")[2], check=False)
    assert second.returncode == 1 and "cannot listen on 127.0.0.1" in second.stderr


def test_degraded_and_unusable_cards_and_verdicts_that_expire(nats, gpubus, page):
    publish_odd_cards(nats.url)
    page.goto(start_dashboard(gpubus)[1])
    expect(page.locator(".card[data-uuid=GPU-slow]")).to_contain_text("! degraded")
    expect(page.locator(".card[data-uuid=GPU-slow]")).to_contain_text("Its PCIe link is x4.")
    expect(page.locator(".card[data-uuid=GPU-empty]")).to_contain_text("has no instance")
    expect(page.locator("#nodes")).to_contain_text("RmInitAdapter failed.")
    expect(page.locator("#nodes")).to_contain_text("Takes no pods: no driver is loaded.")

    publish_odd_cards(nats.url, confirmed_seconds=0.5)
    expect(page.locator(".card[data-uuid=GPU-slow]")).to_contain_text("? unknown")
    expect(page.locator("#problem")).to_contain_text("Health has stopped confirming")
    publish_odd_cards(nats.url, confirmed_seconds=600)
    expect(page.locator(".card[data-uuid=GPU-slow]")).to_contain_text("! degraded")
