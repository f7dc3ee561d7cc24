"""A real Kubernetes control plane on loopback: etcd, kube-apiserver and, on request, the rest."""

import contextlib
import json
import secrets
import tempfile
from pathlib import Path

import trustme
import urllib3

from tests.rig.api import Api, ApiError
from tests.rig.process import Process, free_port, port_open
from tests.rig.programs import program
from tests.rig.waiting import wait_until

_ADMISSION_KINDS = [
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingAdmissionPolicy",
]
_WIPED_KINDS = [
    *("Deployment", "ReplicaSet", "DaemonSet", "Job", "Pod", "Node", "ResourceQuota"),
    *("PodTemplate", "LimitRange", "PodDisruptionBudget", "PriorityClass", "Lease", "Secret"),
    *("ResourceClaim", "ResourceClaimTemplate", "ResourceSlice", "DeviceClass", "Event"),
    *("PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSINode", "VolumeAttachment"),
]
_BUILT_IN = ("system-", "apiserver-")


class Cluster(Api):
    """The API server, and a client for it with full rights.

    `feature_gates` (name to bool) go to every component, `api_flags` to the API server alone.
    """

    def __init__(self, folder, *, feature_gates=None, api_flags=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.feature_gates = feature_gates or {}
        self._api_flags = api_flags
        self._token = secrets.token_hex()
        self._stack = contextlib.ExitStack()
        self.ca_path = self.folder / "ca.pem"
        self._write_credentials()
        super().__init__(f"https://127.0.0.1:{self.port}", self._token, self.ca_path)
        self.kubeconfig = self.write_kubeconfig("admin", self._token)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
            data = stack.enter_context(tempfile.TemporaryDirectory(prefix="etcd-", dir=memory))
            etcd_port = free_port()
            self.etcd = stack.enter_context(self._etcd(data, etcd_port))
            self.api_server = stack.enter_context(self._api_server(etcd_port))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def write_kubeconfig(self, name, token):
        server = {"server": self.url, "certificate-authority": str(self.ca_path)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "rig", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": name}}],
            "current-context": "rig",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def scheduler(self, config=None):
        """kube-scheduler, to use in `with`. `config` holds KubeSchedulerConfiguration fields."""
        base = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
        }
        path = self.folder / f"scheduler-{secrets.token_hex(4)}.json"
        path.write_text(json.dumps(base | (config or {})))
        return self._component("kube-scheduler", f"--config={path}")

    def controller_manager(self, *controllers):
        """kube-controller-manager running the named controllers, to use in `with`."""
        return self._component(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={','.join(controllers)}",
            "--leader-elect=false",
        )

    def wipe(self):
        """Delete what tests create. Namespaces and RBAC objects stay."""
        if sum(self.wipe_kind(kind) for kind in _ADMISSION_KINDS):
            wait_until(self._admits_pods)  # The API server forgets a webhook a moment later.
        for kind in _WIPED_KINDS:
            self.wipe_kind(kind)

    def wipe_kind(self, kind):
        found = [item["metadata"] for item in self.list(kind)]
        found = [meta for meta in found if not meta["name"].startswith(_BUILT_IN)]
        for meta in found:
            if meta.get("finalizers"):
                patch = {"metadata": {"finalizers": None}}
                self.patch(kind, meta["name"], patch, meta.get("namespace"))
        if kind in ("PriorityClass", "Lease"):
            for meta in found:
                self.delete(kind, meta["name"], meta.get("namespace"))
        else:
            for namespace in {meta.get("namespace") for meta in found}:
                self.delete(kind, None, namespace)
        return len(found)

    def _admits_pods(self):
        container = {"name": "c", "image": "i", "resources": {"limits": {"nvidia.com/gpu": 1}}}
        pod = {"kind": "Pod", "metadata": {"name": "probe"}, "spec": {"containers": [container]}}
        with contextlib.suppress(ApiError):
            return self.create(pod, dryRun="All")["spec"]["schedulerName"] == "default-scheduler"

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_path)
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(self.folder / "server.pem")
        leaf.private_key_pem.write_to_path(self.folder / "server.key")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")

    def _etcd(self, data, port):
        clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
        command = [
            program("etcd"),
            f"--data-dir={data}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",
            "--log-level=error",
        ]
        return Process(command, self.folder / "etcd.log", ready=lambda _: port_open(port))

    def _api_server(self, etcd_port):
        key = self.folder / "server.key"
        command = [
            program("kube-apiserver"),
            f"--etcd-servers=http://127.0.0.1:{etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.folder / 'server.pem'}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--allow-privileged",
            # These two wait for controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *self._gate_flags(),
            *self._api_flags,
        ]
        return Process(command, self.folder / "kube-apiserver.log", ready=self._api_ready)

    def _api_ready(self, _):
        with contextlib.suppress(ApiError, urllib3.exceptions.HTTPError):
            return self.request("GET", "/readyz") and self.get("Namespace", "default")

    def _component(self, name, *flags):
        port = free_port()
        serve = ["--bind-address=127.0.0.1", f"--secure-port={port}"]
        command = [program(name), *serve, *self._gate_flags(), *flags]
        return Process(command, self.folder / f"{name}.log", ready=lambda _: port_open(port))

    def _gate_flags(self):
        return [f"--feature-gates={gate}={on}" for gate, on in self.feature_gates.items()]
