"""A stand-in for nvidia-smi's persistence, reset and MIG commands, on an `NvmlMachine`.

Each call is added to the machine's file `smi-calls`. A reset waits while `smi-wait` exists, and
fails with the status and words in `smi-fails`.
"""

import argparse
import fcntl
import mmap
import os
import sys
import time
import uuid
from pathlib import Path

from tests.standins.nvml import Driver

BUSY = 255


def reset(folder, file, cards):
    while (folder / "smi-wait").exists():
        time.sleep(0.01)
    if (folder / "smi-fails").exists():
        status, words = (folder / "smi-fails").read_text().split(" ", 1)
        print(words)
        return int(status)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # An NVML client holds every card.
    except BlockingIOError:
        print("In use by another client")
        return BUSY
    if any(card.persistence for card in cards):
        print("In use by another client")
        return BUSY
    for card in cards:
        card.reset()
        for instance in card.instances:
            instance.present = instance.size = 0
    return 0


def create_instances(card, profiles):
    for gi, (instance, profile) in enumerate(zip(card.instances, profiles, strict=False)):
        instance.uuid = f"MIG-{uuid.uuid4()}".encode()
        instance.name = card.name + f" MIG {profile}".encode()
        instance.gi, instance.ci, instance.memory_mib, instance.present = gi, 0, 9728, 1


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("mig", nargs="?", choices=["mig"])
    parser.add_argument("-i", required=True)
    parser.add_argument("--persistence-mode", type=int)
    parser.add_argument("--gpu-reset", action="store_true")
    parser.add_argument("--create-gpu-instance")
    parser.add_argument("--default-compute-instance", action="store_true")
    given = parser.parse_args()
    with (folder / "smi-calls").open("a") as calls:
        print(*sys.argv[1:], file=calls)
    with (folder / "machine").open("r+b") as file:
        driver = Driver.from_buffer(mmap.mmap(file.fileno(), 0))
        cards = [card for card in driver.cards if card.uuid.decode() in given.i.split(",")]
        if given.gpu_reset:
            return reset(folder, file, cards)
        if given.mig and given.default_compute_instance:
            create_instances(cards[0], given.create_gpu_instance.split(","))
        else:
            cards[0].persistence = given.persistence_mode
            for descriptor in () if given.persistence_mode else folder.glob("proc/*/fd/*"):
                if descriptor.name == f"persistenced-{cards[0].minor}":
                    descriptor.unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["NVML_STANDIN"])))
