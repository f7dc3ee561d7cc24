"""One GPU's state, driven by hand through the state machine."""

from datetime import UTC, datetime, timedelta

from gpubus.model.devices import Gpu, MigInstance, card_replicas, mig_devices
from gpubus.protocol.agent import Event, Reading
from gpubus_health import verdicts
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from gpubus_health.transitions import is_next, step


def card(*instances, uuid="GPU-a", pci="0000:4e:00"):
    """Two replicas, or these (uuid, gi, ci) MIG instances."""
    mig = tuple(MigInstance(name, "1g.10gb", gi, ci, 9728) for name, gi, ci in instances)
    devices = tuple(d for part in mig for d in mig_devices(part, 1)) or card_replicas(uuid, 2)
    return Gpu(uuid=uuid, model="H100", memory_mib=81559, pci=pci, mig=mig or None, devices=devices)


class Story:
    def __init__(self, *instances, policy=None, **reading):
        self.card, self.policy = card(*instances), policy or Policy()
        self.state = GpuState(gpu="GPU-a")
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.node, self.boot, self.journal, self.seq = "n", "boot", "j", 0
        self.cap_has_room = False
        self.check(**reading)

    def send(self, kind, source="driver", **fields):
        self.seq += 1
        self.wait(seconds=1)
        self.event = event = Event(
            version=1,
            id=f"e{self.seq}",
            node=self.node,
            gpu="GPU-a",
            time=self.now,
            kind=kind,
            source=source,
            boot=self.boot,
            **{"journal": self.journal, "seq": self.seq, "after": 0} | fields,
        )
        assert is_next(self.state, event)
        self.state, self.change = step(self.state, event, self.policy, self.cap_has_room)
        return self

    def xid(self, xid, **fields):
        return self.send("xid", xid=xid, **fields)

    def check(self, **reading):
        return self.send("check", card=self.card, reading=Reading(**reading))

    def reboot(self, **reading):
        self.boot += "+"
        return self.check(**reading)

    def repartition(self, *instances, **reading):
        self.card = card(*instances)
        return self.check(**reading)

    def wait(self, **duration):
        self.now += timedelta(**duration)
        return self

    @property
    def groups(self):
        return verdicts.standing(self.state, None, self.now)

    @property
    def out(self):
        """The reason for which each unhealthy device is out."""
        return {d: g.reason for g in self.groups if g.state == "unhealthy" for d in g.devices}

    @property
    def reason(self):
        (group,) = self.groups
        return group.reason
