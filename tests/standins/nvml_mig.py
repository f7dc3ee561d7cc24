"""The MIG side of a stand-in card: its profiles, and the instances that stand on it."""

from tests.standins.nvml import NvmlMachine

# By NVML's profile number: name, id, memory slices, starts, how many fit, and MiB. The 1g's size
# is not the simulation's, so that a test can tell where a figure came from.
_H100 = {
    0: ("1g.10gb", 19, 1, range(7), 7, 9856),
    1: ("2g.20gb", 14, 2, (0, 2, 4), 3, 20096),
    2: ("3g.40gb", 9, 4, (0, 4), 2, 40448),
    3: ("4g.40gb", 5, 4, (0,), 1, 40448),
    4: ("7g.80gb", 0, 8, (0,), 1, 81152),
    7: ("1g.10gb+me", 20, 1, range(7), 1, 9856),
    9: ("1g.20gb", 15, 2, (0, 2, 4, 6), 4, 20096),
}


def with_profiles(card):
    for number, (name, id_, size, starts, most, memory_mib) in _H100.items():
        profile = card.profiles[number]
        profile.name, profile.id, profile.compute_slices = name.encode(), id_, int(name[0])
        profile.size, profile.most, profile.memory_mib = size, most, memory_mib
        profile.starts = sum(1 << start for start in starts)
    return card


def standing(card):
    """The GPU instances, with or without a compute instance, by position."""
    names = {id_: name for name, id_, *_ in _H100.values()}
    return {
        f"{names[one.profile_id]}@{one.start}-{one.start + one.size - 1}": one
        for one in card.instances
        if one.size
    }


def make_by_hand(card, name, start, *, compute_instance=True):
    """As an operator would, with nvidia-smi."""
    _, id_, size, _, _, memory_mib = next(one for one in _H100.values() if one[0] == name)
    index, made = next((i, one) for i, one in enumerate(card.instances) if not one.size)
    made.uuid, made.name = f"MIG-by-hand-{index}".encode(), card.name + f" MIG {name}".encode()
    made.gi, made.profile_id, made.start, made.memory_mib = index + 1, id_, start, memory_mib
    made.size, made.present = size, compute_instance
    return made


def destroy_all(card):
    """As a reset or a reboot does."""
    for one in card.instances:
        one.present = one.size = 0


def device_nodes(machine: NvmlMachine, card, instance):
    gi = machine.folder / f"capabilities/gpu{card.minor}/mig/gi{instance.gi}"
    minors = (path.read_text().split()[1] for path in (gi / "access", gi / "ci0/access"))
    return {f"/dev/nvidia{card.minor}", *(f"/dev/nvidia-caps/nvidia-cap{one}" for one in minors)}
