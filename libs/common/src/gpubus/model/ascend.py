"""Huawei Ascend chips and their vNPU templates."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from gpubus.base.errors import UserError
from gpubus.base.yaml_files import read_one

_Mib = Annotated[int, Meta(gt=0)]


class Chip(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str  # as in the inventory, and in the resource name huawei.com/<model>
    chip_name: str  # as DCMI reports it
    memory_mib: _Mib  # what can be allocated
    capacity_mib: _Mib  # the largest request that still means "the whole chip"
    templates: dict[str, _Mib] = {}
    paired: bool = False  # handed out as modules of two chips

    @property
    def slots(self) -> int:
        return self.memory_mib // min(self.templates.values(), default=self.memory_mib)

    def round_up(self, memory_mib: int) -> tuple[str | None, int]:
        """The smallest template that holds the request, else no template and the whole chip."""
        fitting = [(size, name) for name, size in self.templates.items() if size >= memory_mib]
        if not fitting:
            return None, self.memory_mib
        size, name = min(fitting)
        return name, size


def _chip(model: str, chip_name: str, memory_mib: int, **templates: int) -> Chip:
    return Chip(
        model=model,
        chip_name=chip_name,
        memory_mib=memory_mib,
        capacity_mib=memory_mib,
        templates=templates,
        paired=model == "Ascend910C",
    )


_BUILT_IN = (
    _chip("Ascend910A", "910A", 32768, vir02=2184, vir04=4369, vir08=8738, vir16=17476),
    _chip("Ascend910B2", "910B2", 65536, vir03_1c_8g=8192, vir06_1c_16g=16384, vir12_3c_32g=32768),
    _chip("Ascend910B3", "910B3", 65536, vir05_1c_16g=16384, vir10_3c_32g=32768),
    _chip("Ascend910B4-1", "910B4-1", 65536, vir05_1c_16g=16384, vir10_3c_32g=32768),
    _chip("Ascend910B4", "910B4", 32768, vir05_1c_8g=8192, vir10_3c_16g=16384),
    _chip("Ascend910C", "Ascend910", 65536, vir05_1c_16g=16384, vir10_3c_32g=32768),
    Chip(
        model="Ascend310P",
        chip_name="310P3",
        memory_mib=21527,
        capacity_mib=24576,
        templates={"vir01": 3072, "vir02": 6144, "vir04": 12288},
    ),
)


class _ChipFile(Struct, forbid_unknown_fields=True):
    chips: list[Chip]


def load_chips(extra: Path | None = None) -> dict[str, Chip]:
    """The chips by model. An operator's file adds models and replaces built-in ones."""
    added = read_one(extra, _ChipFile).chips if extra else []
    for chip in added:
        if not max(chip.templates.values(), default=0) <= chip.memory_mib <= chip.capacity_mib:
            raise UserError(
                f"{extra}: {chip.model}: no template may exceed memory_mib, "
                "nor memory_mib capacity_mib"
            )
    return {chip.model: chip for chip in (*_BUILT_IN, *added)}
