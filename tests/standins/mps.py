"""A stand-in for the MPS control daemon: its name, its flags and its socket.

It runs in namespaces of its own, so that it can have another /dev/shm.
"""

import sys

_LISTEN = """
import os, socket, time
control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
path = os.environ["CUDA_MPS_PIPE_DIRECTORY"] + "/control"
if os.path.exists(path):
    os.unlink(path)
control.bind(path)
control.listen()
print("listening", flush=True)
time.sleep(3600)
"""
_START = 'mount --bind "$0" /dev/shm && exec -a nvidia-cuda-mps-control "$@"'


def mps_daemon(namespaces, pipe_dir, shm_dir, *flags):
    program = [sys.executable, "-c", _LISTEN, "-f", *flags]
    return namespaces.process(
        "mps",
        ["unshare", "--mount", "bash", "-c", _START, shm_dir, *program],
        env={"CUDA_MPS_PIPE_DIRECTORY": pipe_dir, "PYTHONHOME": sys.base_prefix},
        ready=lambda daemon: "listening" in daemon.output,
    )
