"""HAMi-core's usage file, laid out field by field as its header declares `shared_region_t`."""

import ctypes
import mmap
from ctypes import c_char, c_int32, c_uint32, c_uint64

MAGIC = 19920718
_DEVICES, _PROCESSES = 16, 1024
_Semaphore = c_uint64 * 4


class _Slot(ctypes.Structure):
    _fields_ = (
        ("pid", c_int32),
        ("host_pid", c_int32),
        ("memory", c_uint64 * 8 * _DEVICES),
        ("monitored_memory", c_uint64 * _DEVICES),
        ("utilization", c_uint64 * 6 * _DEVICES),
        ("status", c_int32),
        ("spare", c_uint64 * 3),
    )


def _region_type(second_semaphore_first):
    class Region(ctypes.Structure):
        _fields_ = (
            ("initialized_flag", c_int32),
            ("major_version", c_uint32),
            ("minor_version", c_uint32),
            ("sm_init_flag", c_int32),
            ("owner_pid", c_uint64),
            ("semaphores", _Semaphore * (1 + second_semaphore_first)),
            ("device_num", c_uint64),
            ("uuids", c_char * 96 * _DEVICES),
            ("limit", c_uint64 * _DEVICES),
            ("sm_limit", c_uint64 * _DEVICES),
            ("procs", _Slot * _PROCESSES),
            ("proc_num", c_int32),
            ("utilization_switch", c_int32),
            ("recent_kernel", c_int32),
            ("priority", c_int32),
            ("last_kernel_time", c_uint64),
            ("spare_or_semaphore", _Semaphore),
        )

    return Region


def create_usage_file(path, minor=2, *, second_semaphore_first=False):
    """Make the file as the library does, and return the library's view of it."""
    kind = _region_type(second_semaphore_first)
    with path.open("w+b") as file:
        file.truncate(ctypes.sizeof(kind) + 1)
        region = kind.from_buffer(mmap.mmap(file.fileno(), 0))
    region.major_version, region.minor_version = 1, minor
    region.utilization_switch, region.recent_kernel, region.priority = 1, 2, 1
    region.initialized_flag = MAGIC
    return region
