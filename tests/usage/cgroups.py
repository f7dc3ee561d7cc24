"""/proc/PID/cgroup of a pod's process, as each cgroup version, driver and runtime writes it."""

_V1_CONTROLLERS = ("pids", "devices", "memory", "cpu,cpuacct", "name=systemd")


def _v1(path):
    lines = (f"{9 - n}:{name}:{path}\n" for n, name in enumerate(_V1_CONTROLLERS))
    return "10:rdma:/\n" + "".join(lines) + "0::/system.slice/containerd.service\n"


def _slice(uid):
    return f"kubepods-burstable-pod{uid.replace('-', '_')}.slice"


def _systemd(uid):
    return f"/kubepods.slice/kubepods-burstable.slice/{_slice(uid)}"


LAYOUTS = {
    "v1 cgroupfs containerd": lambda uid, own: _v1(f"/kubepods/burstable/pod{uid}/{own}"),
    "v1 cgroupfs CRI-O": lambda uid, own: _v1(f"/kubepods/pod{uid}/crio-{own}"),
    "v1 systemd containerd": lambda uid, own: _v1(f"{_systemd(uid)}/cri-containerd-{own}.scope"),
    "v1 systemd CRI-O": lambda uid, own: _v1(f"{_systemd(uid)}/crio-{own}.scope"),
    "v1 drivers that differ": lambda uid, own: _v1(
        f"/system.slice/containerd.service/{_slice(uid)}:cri-containerd:{own}"
    ),
    "v2 cgroupfs containerd": lambda uid, own: f"0::/kubepods/besteffort/pod{uid}/{own}\n",
    "v2 systemd containerd": lambda uid, own: f"0::{_systemd(uid)}/cri-containerd-{own}.scope\n",
    "v2 systemd CRI-O": lambda uid, own: f"0::{_systemd(uid)}/crio-{own}.scope/container\n",
    "v2 from a cgroup namespace": lambda uid, own: f"0::/../../{_slice(uid)}/crio-{own}.scope\n",
    "v2 in a node that is a container": lambda uid, own: (
        f"0::/system.slice/docker-{'d' * 64}.scope{_systemd(uid)}/cri-containerd-{own}.scope\n"
    ),
    "v2 without pod cgroups": lambda _, own: f"0::/k8s.io/{own}\n",
}
