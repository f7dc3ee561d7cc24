"""Stand-ins for the public images that gpubus names, made of local files and Debian's packages."""

import hashlib
import inspect
import io
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from pathlib import Path

import yaml

from gpubus_cli.install.debian import cache_dir, unpack
from tests.rig.programs import container_tools, debian_13_source, program

ROOT = Path(__file__).parents[2]
GPUBUS = "gpubus:test"
PYTHON = re.search(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
NATS = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["nats"]["image"]
HAMI_LIBRARY = "stands in for HAMi-core"

_PATH = "ENV PATH=/usr/local/bin:/bin"
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "idlelib", "tkinter", "lib2to3"}
# Wheels may count on these, although Python itself does not link them.
_MANYLINUX = ("libstdc++.so.6", "libgcc_s.so.1", "librt.so.1", "libdl.so.2", "libpthread.so.0")


class Layer(tarfile.TarFile):
    """A root file system with a shell."""

    def add_shell(self):
        busybox = next(container_tools().glob("**/bin/busybox"))
        self.add(busybox, "bin/busybox")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            if applet != "busybox":
                self.add_entry(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        for folder in ("tmp", "var/tmp"):
            self.add_entry(folder, type=tarfile.DIRTYPE, mode=0o1777)
        self.add_entry("run", type=tarfile.DIRTYPE)
        self.add_entry("var/run", type=tarfile.SYMTYPE, linkname="/run")
        self.add_entry("etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        self.add_entry("etc/group", "root:x:0:\n")

    def add_entry(self, name, text="", **fields):
        entry = tarfile.TarInfo(name)
        for field, value in ({"size": len(text), "mode": 0o755} | fields).items():
            setattr(entry, field, value)
        self.addfile(entry, io.BytesIO(text.encode()))

    def add_libraries(self, *programs):
        """What the programs link, each at the path that it has here."""
        listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
        for library in sorted(set(re.findall(r"(/\S+) \(0x", listed))):
            self.add(Path(library).resolve(), library)


def python(layer):
    """This interpreter. Its pip has the wheels that the build needs, and no index."""
    executable, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    layer.add(executable)
    layer.add_entry("usr/local/bin/python", type=tarfile.SYMTYPE, linkname=str(executable))
    for part in stdlib.iterdir():
        if part.name not in _NOT_STDLIB and not part.name.startswith("config-"):
            layer.add(part.resolve(), part, filter=lambda f: None if ".opt-" in f.name else f)
    if pip_wheels := sysconfig.get_config_var("WHEEL_PKG_DIR"):
        layer.add(pip_wheels)
    layer.add_libraries(executable, *stdlib.glob("lib-dynload/*.so"))
    for name in _MANYLINUX:
        library = Path("/lib", sysconfig.get_config_var("MULTIARCH"), name)
        layer.add(library.resolve(), library)
    with tempfile.TemporaryDirectory() as wheels:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        subprocess.run([*pip, "-c", ROOT / "constraints.txt", "-d", wheels, *wanted], check=True)
        layer.add(wheels, "wheels")
    return ["ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"]


def nats(layer):
    folder = unpack(["nats-server"], cache_dir() / "nats-image", source=debian_13_source())
    layer.add(folder / "usr/sbin/nats-server", "usr/local/bin/nats-server")
    layer.add_libraries(folder / "usr/sbin/nats-server")
    return ['ENTRYPOINT ["nats-server"]']


def kube_scheduler(layer):
    layer.add(program("kube-scheduler"), "usr/local/bin/kube-scheduler")
    layer.add_libraries("/bin/sh")  # for the loader
    return []


def hami(layer):
    layer.add_entry("k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0", HAMI_LIBRARY)
    return []


def provide(docker, name, fill):
    """Give the engine a stand-in under `name`, unless it has it from an earlier run."""
    inputs = [inspect.getsource(Layer), inspect.getsource(fill), sys.version]
    if fill is python:
        inputs.append((ROOT / "constraints.txt").read_text())
    label = "made-of=" + hashlib.sha256("".join(inputs).encode()).hexdigest()
    if docker("images", "--quiet", f"--filter=label={label}", name):
        return
    with tempfile.NamedTemporaryFile() as file:
        with Layer.open(file.name, "w") as layer:
            layer.add_shell()
            changes = [_PATH, f"LABEL {label}", *fill(layer)]
        docker("import", *(f"--change={change}" for change in changes), file.name, name)


def build_gpubus(docker):
    provide(docker, PYTHON, python)
    docker("build", "--tag", GPUBUS, ROOT)
    docker("image", "prune", "--force")
