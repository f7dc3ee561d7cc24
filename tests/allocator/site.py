"""The three services on a real API server and bus, with a simulated fleet and no kubelets."""

import contextlib
import copy
import json
import ssl
import threading
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from gpubus.cards import read_cards
from gpubus.offers import card_tokens
from tests.allocator.builders import NAMES, inventories, pod, write_fleet
from tests.rig import free_port, wait_until
from tests.rig.api import ApiError

ANNOTATION = "gpubus.dev/devices"
EXTENDED = "gpubus-extended"


def tokens(inventory):
    """What the agent's device plugin would make a Node's allocatable."""
    counts = Counter({NAMES.gpu: 0})
    for card in read_cards(inventory).values():
        counts.update(card_tokens(card, NAMES))
    return dict(counts)


def with_share_tokens(manifest):
    """The manifest with the one change of admission's that a node's counts depend on."""
    if "hami.io/vgpu-devices-allocated" in manifest["metadata"].get("annotations", ()):
        return manifest  # HAMi stored it.
    manifest = copy.deepcopy(manifest)
    spec = manifest["spec"]
    for one in (*spec.get("initContainers", ()), *spec["containers"]):
        for side in one.get("resources", {}).values():
            if NAMES.gpu in side and side.keys() & {NAMES.memory, NAMES.percentage, NAMES.cores}:
                side[NAMES.share] = side.pop(NAMES.gpu)
    return manifest


def scheduler_config(extender_url, **extender):
    unchecked = sorted({*NAMES.sizes, NAMES.gpu})
    ignored = {"name": "NodeResourcesFit", "args": {"ignoredResources": unchecked}}
    no_preemption = {"postFilter": {"disabled": [{"name": "DefaultPreemption"}]}}
    verbs = {f"{verb}Verb": verb for verb in ("filter", "bind")}
    return {
        "percentageOfNodesToScore": 100,
        "profiles": [
            {"schedulerName": EXTENDED, "plugins": no_preemption, "pluginConfig": [ignored]}
        ],
        "extenders": [{"urlPrefix": extender_url, "nodeCacheCapable": True} | verbs | extender],
    }


def webhook_configuration(kind, url, ca, resource):
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": f"{kind}WebhookConfiguration",
        "metadata": {"name": "under-test"},
        "webhooks": [
            {
                "name": "test.gpubus.dev",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": 30,
                "clientConfig": {"url": url, "caBundle": b64encode(ca.cert_pem.bytes()).decode()},
                "rules": [
                    {
                        "apiGroups": [""],
                        "apiVersions": ["v1"],
                        "operations": ["CREATE"],
                        "resources": [resource],
                    }
                ],
            }
        ],
    }


class Site:
    def __init__(self, cluster, gpubus, folder):
        self.cluster = cluster
        self.gpubus = gpubus
        self.folder = folder
        self.ca = trustme.CA()
        self.webhook_port, self.extender_port = free_port(), free_port()
        self.issue_certificate(self.ca)

    def issue_certificate(self, ca):
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            self.folder / "tls.pem"
        )

    def start(self, *nodes, flags=(), allocator=True, health_flags=()):
        for inventory in inventories(*nodes):
            machine = inventory.machine
            cpu = {"cpu": f"{machine.cpu_millicores}m"} if machine.cpu_millicores else {}
            taints = [{"key": t.key, "value": t.value, "effect": t.effect} for t in machine.taints]
            self.cluster.create_node(
                inventory.node,
                allocatable=tokens(inventory) | cpu,
                labels=machine.labels,
                taints=taints,
            )
        self.health = self.gpubus.start("health", *health_flags)
        self.start_agent(*nodes)
        if allocator:
            self.allocator = self.start_allocator(*flags)
            self.allocator.wait_for_output('"deciding"')
        self.await_states(lambda states: states and set(states.values()) == {"healthy"})

    def start_agent(self, *nodes):
        fleet = write_fleet(self.folder / "fleet.json", nodes)
        state = self.folder / "agent"
        self.agent = self.gpubus.start("node-agent", "--fleet", fleet, "--state-dir", state)

    def start_allocator(self, *flags):
        pem = self.folder / "tls.pem"
        return self.gpubus.start(
            *("allocator", "--kubeconfig", self.cluster.kubeconfig),
            *("--tls-cert", pem, "--tls-key", pem),
            *("--webhook-port", self.webhook_port, "--extender-port", self.extender_port),
            *flags,
        )

    def await_states(self, wanted):
        def states():
            return {one["device"]: one["state"] for one in self.gpubus.json("status")["devices"]}

        wait_until(lambda: wanted(states()))

    def enable_webhook(self):
        url = f"https://127.0.0.1:{self.webhook_port}/mutate"
        self.cluster.create(webhook_configuration("Mutating", url, self.ca, "pods"))
        probe = pod("probe", gpu=1)
        wait_until(
            lambda: self.cluster.create(probe, dryRun="All")["spec"]["schedulerName"] == "gpubus"
        )

    def scheduler(self):
        return self.cluster.scheduler(scheduler_config(f"http://127.0.0.1:{self.extender_port}"))

    def create(self, *manifests, scheduler="gpubus"):
        """All at once. With `scheduler` None, the webhook chooses."""

        def create(manifest):
            named = {"schedulerName": scheduler} if scheduler else {}
            manifest = with_share_tokens(manifest) if scheduler else manifest
            return self.cluster.create(manifest | {"spec": named | manifest["spec"]})

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(create, manifests))

    def priority(self, **fields):
        """Makes a PriorityClass, and returns the part of a pod's spec that uses it."""
        kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        self.cluster.create(kind | {"metadata": {"name": "high"}, "value": 100} | fields)
        spec = {"priorityClassName": "high"}

        def is_known():
            with contextlib.suppress(ApiError):
                return self.cluster.create(pod("probe", spec=spec), dryRun="All")

        wait_until(is_known)
        return spec

    def get(self, name):
        return self.cluster.get("Pod", name)

    def record(self, name):
        text = self.get(name)["metadata"].get("annotations", {}).get(ANNOTATION)
        return text and json.loads(text)

    def placed(self, name):
        return wait_until(lambda: self.record(name))

    def card_of(self, name):
        return self.placed(name)["containers"]["app"][0]["gpu"]

    def condition(self, name, kind="Pod", type_="PodScheduled"):
        conditions = self.cluster.get(kind, name)["status"].get("conditions", [])
        return next((one for one in conditions if one["type"] == type_), {})

    def waits(self, name, words=""):
        def told():
            condition = self.condition(name)
            assert condition.get("status") == "False"
            assert condition["reason"] in ("Unschedulable", "QuotaExceeded", "GangIncomplete")
            assert words in condition["message"]
            return condition["message"]

        return wait_until(told)

    def events(self, name, reason):
        return [one["message"] for one in self.cluster.events(name) if one["reason"] == reason]

    def event(self, name, reason):
        return wait_until(lambda: self.events(name, reason))[0]

    def set_status(self, name, **status):
        self.cluster.patch("Pod", name, {"status": status}, subresource="status")

    def inject(self, node, gpu, xid, *flags):
        self.gpubus.run("inject", "--node", node, "--gpu", gpu, "--xid", xid, *flags)

    def booked_mib(self):
        """By GPU, from the API server alone."""
        booked = {}
        for one in self.cluster.list("Pod"):
            record = json.loads(one["metadata"].get("annotations", {}).get(ANNOTATION, "{}"))
            for devices in record.get("containers", {}).values():
                for device in devices:
                    booked[device["gpu"]] = booked.get(device["gpu"], 0) + device["memory_mib"]
        return booked

    @contextlib.contextmanager
    def binding_gate(self, judge, action="binding"):
        """Has the API server put each Binding or Eviction to `judge(pod name)`, however slow.

        It returns True to allow, False to deny, None to make the API server answer 500, or 429
        to make it answer that.
        """

        class Gate(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))[
                    "request"
                ]
                verdict = False if request["name"] == "probe" else judge(request["name"])
                review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
                review["response"] = {"uid": request["uid"], "allowed": verdict is True}
                if verdict == 429:
                    review["response"]["status"] = {"code": 429, "message": "slow down"}
                body = json.dumps(review).encode()
                self.send_response(500 if verdict is None else 200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        def is_in_force():
            binding = {"kind": "Binding", "metadata": {"name": "probe"}, "target": {"name": "n"}}
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": "probe"},
            }
            path = self.cluster.path("Pod", "probe", subresource=action)
            try:
                self.cluster.request("POST", path, binding if action == "binding" else eviction)
            except ApiError as error:
                return "denied" in str(error)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / "tls.pem")
        with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            url = f"https://127.0.0.1:{server.server_port}/"
            self.cluster.create(webhook_configuration("Validating", url, self.ca, f"pods/{action}"))
            wait_until(is_in_force)
            try:
                yield
            finally:
                server.shutdown()
