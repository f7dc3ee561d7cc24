"""The calls of Huawei's libdcmi.so that gpubus uses, as dcmi_interface_api.h declares them."""

import ctypes
from ctypes import POINTER, Structure, byref, c_char, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from gpubus_node_agent.driver.base import BackendError, CardLostError, DriverUnavailableError
from gpubus_node_agent.driver.dcmi_vnpus import Vnpu

_SONAME = "libdcmi.so"
_INSTALL_FOLDERS = ("usr/local/dcmi", "usr/local/Ascend/driver/lib64/driver")
_MAX_CARDS = 64
_MAX_ERROR_CODES = 128
_DEVICE_NOT_READY = -8012
_VDIE = 1
_MAIN_CMD_VDEV = 52
_SUB_CMD_ONE_VDEV, _SUB_CMD_ALL_VDEVS = 0, 1
# dcmi_base_resource, dcmi_computing_resource and dcmi_media_resource. The driver checks the size.
_UNREAD_RESOURCES = c_uint64 * ((64 + 96 + 56) // 8)


class _ChipInfo(Structure):
    _fields_ = (
        ("type", c_char * 32),
        ("name", c_char * 32),
        ("version", c_char * 32),
        ("ai_cores", c_uint),
    )


class _PcieInfo(Structure):
    _fields_ = (
        ("vendor_and_device_ids", c_uint * 4),
        ("domain", c_int),
        ("bus", c_uint),
        ("device", c_uint),
        ("function", c_uint),
        ("reserved", c_char * 32),
    )


class _AllVdevs(Structure):
    _fields_ = (
        ("count", c_uint),
        ("ids", c_uint * 32),
        ("groups", c_uint * 2),
        ("resources", _UNREAD_RESOURCES),
    )


class _VdevInfo(Structure):
    _fields_ = (
        ("name", c_char * 16),
        ("status", c_uint),
        ("is_container_used", c_uint),
        ("function_ids", c_uint * 2),
        ("container_id", c_uint64),
        ("resources", _UNREAD_RESOURCES),
    )


class _OneVdev(Structure):
    _fields_ = (("id", c_uint), ("info", _VdevInfo))


_DieId = c_uint * 5
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dcmi_init": (),
    "dcmi_get_driver_version": (c_char_p, c_uint),
    "dcmi_get_card_list": (POINTER(c_int), POINTER(c_int), c_int),
    "dcmi_get_device_num_in_card": (c_int, POINTER(c_int)),
    "dcmi_get_device_chip_info": (c_int, c_int, POINTER(_ChipInfo)),
    "dcmi_get_device_die_v2": (c_int, c_int, c_int, POINTER(_DieId)),
    "dcmi_get_device_pcie_info_v2": (c_int, c_int, POINTER(_PcieInfo)),
    "dcmi_get_device_logic_id": (POINTER(c_int), c_int, c_int),
    "dcmi_get_device_phyid_from_logicid": (c_uint, POINTER(c_uint)),
    "dcmi_get_device_health": (c_int, c_int, POINTER(c_uint)),
    "dcmi_get_device_errorcode_v2": (c_int, c_int, POINTER(c_int), POINTER(c_uint), c_uint),
    "dcmi_get_device_info": (c_int, c_int, c_int, c_uint, c_void_p, POINTER(c_uint)),
    "dcmi_set_destroy_vdevice": (c_int, c_int, c_uint),
}


class Address(NamedTuple):
    """How DCMI names a chip. It is never stored or published."""

    card: int
    device: int


class Dcmi:
    """libdcmi.so through ctypes, with its error codes turned into exceptions."""

    def __init__(self, driver_root: Path) -> None:
        installed = (driver_root / folder / _SONAME for folder in _INSTALL_FOLDERS)
        try:
            self._library = ctypes.CDLL(next((str(p) for p in installed if p.exists()), _SONAME))
            for name, arguments in _SIGNATURES.items():
                getattr(self._library, name).argtypes = arguments
            self._call("dcmi_init")
        except (OSError, AttributeError, BackendError) as error:
            raise DriverUnavailableError(f"no Ascend driver: {error}") from error

    def driver_version(self) -> str:
        version = ctypes.create_string_buffer(64)
        self._call("dcmi_get_driver_version", version, len(version))
        return version.value.decode()

    def cards(self) -> list[int]:
        count, cards = c_int(), (c_int * _MAX_CARDS)()
        self._call("dcmi_get_card_list", byref(count), cards, len(cards))
        return [card for card in cards[: count.value] if card >= 0]

    def chips_on(self, card: int) -> int:
        count = c_int()
        self._call("dcmi_get_device_num_in_card", card, byref(count))
        return count.value

    def chip_name(self, chip: Address) -> str:
        info = _ChipInfo()
        self._call("dcmi_get_device_chip_info", *chip, byref(info))
        return str(info.name.decode())

    def die_id(self, chip: Address) -> str:
        """Spelled as Huawei's and HAMi's plugins spell it."""
        words = _DieId()
        self._call("dcmi_get_device_die_v2", *chip, _VDIE, byref(words))
        return "-".join(f"{word:08X}" for word in words)

    def pci(self, chip: Address) -> str:
        info = _PcieInfo()
        self._call("dcmi_get_device_pcie_info_v2", *chip, byref(info))
        return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}"

    def physical_id(self, chip: Address) -> int:
        logical, physical = c_int(), c_uint()
        self._call("dcmi_get_device_logic_id", byref(logical), *chip)
        self._call("dcmi_get_device_phyid_from_logicid", logical.value, byref(physical))
        return physical.value

    def health(self, chip: Address) -> int:
        level = c_uint()
        self._call("dcmi_get_device_health", *chip, byref(level))
        return level.value

    def error_codes(self, chip: Address) -> list[int]:
        count, codes = c_int(), (c_uint * _MAX_ERROR_CODES)()
        self._call("dcmi_get_device_errorcode_v2", *chip, byref(count), codes, len(codes))
        return sorted(codes[: count.value])

    def vnpus(self, chip: Address) -> list[Vnpu]:
        vdevs = _AllVdevs()
        self._query_vdevs(chip, _SUB_CMD_ALL_VDEVS, vdevs)
        found = [_OneVdev(id=vdev) for vdev in vdevs.ids[: vdevs.count]]
        for vdev in found:
            self._query_vdevs(chip, _SUB_CMD_ONE_VDEV, vdev)
        return [Vnpu(v.id, v.info.name.decode(), bool(v.info.is_container_used)) for v in found]

    def destroy_vnpu(self, chip: Address, vnpu: int) -> None:
        self._call("dcmi_set_destroy_vdevice", *chip, vnpu)

    def _query_vdevs(self, chip: Address, command: int, answer: Structure) -> None:
        size = c_uint(ctypes.sizeof(answer))
        self._call(
            "dcmi_get_device_info", *chip, _MAIN_CMD_VDEV, command, byref(answer), byref(size)
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            kind = CardLostError if code == _DEVICE_NOT_READY else BackendError
            raise kind(f"{name} returned {code}")
