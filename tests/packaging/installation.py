"""The chart on a real node, with images from the real Dockerfile."""

import base64
import contextlib
import json
import time

from tests.delivery.pods import Seen
from tests.packaging import chart, images
from tests.packaging.chart import NAMESPACE
from tests.rig import wait_until
from tests.rig.api import ApiError
from tests.rig.network import fetch

SLOW_S = 240


def save_images(docker, archive):
    """Everything that the chart runs by default, under the names that it uses."""
    specs = chart.pod_specs(chart.render())
    scheduler = specs["scheduler"]["containers"][0]["image"]
    hami = specs["agent"]["initContainers"][0]["image"]
    images.provide(docker, scheduler, images.kube_scheduler)
    images.provide(docker, hami, images.hami)
    docker("save", f"--output={archive}", images.GPUBUS, images.NATS, scheduler, hami)
    return archive


class Installation:
    def __init__(self, node):
        self.node = node
        self.cluster = node.cluster

    def install(self, **values):
        try:
            chart.install(self.cluster, "--wait", f"--timeout={SLOW_S}s", **values)
        except chart.CommandError:
            self.print_state()
            raise

    def print_state(self):
        print(self.kubectl("get", "pods", "--all-namespaces"))
        print(self.kubectl("get", "events", "--all-namespaces", "--field-selector=type=Warning"))
        for pod in self.cluster.list("Pod", NAMESPACE):
            for container in pod["spec"]["containers"]:
                for lines in self.node.logs(pod, container["name"]).values():
                    news = [line for line in lines if "Healthcheck failed" not in line]
                    print(pod["metadata"]["name"], *news[-25:], sep="\n  ")

    def kubectl(self, *args):
        return chart.run("kubectl", *args, kubeconfig=self.cluster.kubeconfig)

    def gpubus(self, *args):
        """Runs a command in the console pod, as operators do."""
        return self.kubectl("exec", "deploy/gpubus-console", "--", "gpubus", *args)

    def states(self):
        devices = json.loads(self.gpubus("status", "-o", "json"))["devices"]
        return {device["gpu"]: device["state"] for device in devices}

    def pods(self, component=None):
        label = "app.kubernetes.io/component" + (f"={component}" if component else "")
        found = self.cluster.list("Pod", NAMESPACE, labelSelector=label)
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def log(self, pod):
        runs = self.node.logs(pod, pod["spec"]["containers"][0]["name"])
        return "\n".join(line for lines in runs.values() for line in lines)

    def metrics(self, pod):
        return fetch(f"http://{pod['status']['podIP']}:9400/metrics")

    def secret(self, name):
        data = self.cluster.get("Secret", f"gpubus-{name}", NAMESPACE).get("data", {})
        return {key: base64.b64decode(value) for key, value in data.items()}

    def start(self, pod, scheduler=None):
        """Returns the pod running, and what it saw. With no `scheduler`, the webhook chooses."""
        pod["spec"]["schedulerName"] = scheduler

        def create():
            try:
                return self.cluster.create(pod)
            except ApiError as error:  # kube-proxy may not know of the webhook's pods yet
                raise AssertionError(error) from error

        created = wait_until(create, interval_s=0.5)

        def reported():
            lines = self.node.logs(created, "app").get(0, [])
            return "end" in lines and Seen.parse(lines)

        seen = wait_until(reported, timeout_s=SLOW_S / 2, interval_s=0.2)
        return self.cluster.get("Pod", pod["metadata"]["name"]), seen

    def refresh_volumes(self):
        """Has kubelet update mounted Secrets now, rather than within a minute."""
        patch = {"metadata": {"annotations": {"nudged": str(time.monotonic_ns())}}}
        for pod in self.pods():
            self.cluster.patch("Pod", pod["metadata"]["name"], patch, NAMESPACE)

    @contextlib.contextmanager
    def bindings_refused(self):
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
        specs = {
            "ValidatingAdmissionPolicy": {
                "matchConstraints": {"resourceRules": [rule | {"resources": ["pods/binding"]}]},
                "validations": [{"expression": "false"}],
            },
            "ValidatingAdmissionPolicyBinding": {"policyName": "no", "validationActions": ["Deny"]},
        }

        def refused():
            binding = {"metadata": {"name": "none"}, "target": {"name": "none"}}
            path = self.cluster.path("Pod", "none", subresource="binding")
            try:
                self.cluster.request("POST", path, binding)
            except ApiError as error:
                return "denied" in str(error)

        for kind, spec in specs.items():
            self.cluster.create({"kind": kind, "metadata": {"name": "no"}, "spec": spec})
        wait_until(refused)
        yield
        for kind in specs:
            self.cluster.delete(kind, "no")
        wait_until(lambda: not refused())
