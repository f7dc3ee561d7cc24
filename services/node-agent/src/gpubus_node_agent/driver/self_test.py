"""Fills a card's memory from a CUDA kernel, and reads it back.

`python -m gpubus_node_agent.driver.self_test DRIVER_ROOT PERCENT`, with CUDA_VISIBLE_DEVICES set to
one UUID, tests that much of the free memory. It is a process of its own, since CUDA can hang or
crash on a bad card, and keeps the card open until its process ends. It prints one line.
"""

import ctypes
import secrets
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path

from gpubus_node_agent.driver.nvml_library import preload

PASSED, FAILED, NOT_STARTED = 0, 1, 3  # exit statuses
CUDA_LIBRARY = "libcuda.so.1"

_COMPILER_LIBRARY = "libnvidia-ptxjitcompiler.so.1"
_CHUNK_BYTES = 2**28
_SAMPLE_WORDS = 256
_BLOCKS, _THREADS = 1024, 256
_MULTIPLIER = 2654435761  # odd, so no two words of a chunk get the same value
_ALL_BITS = 0xFFFFFFFF

# Each thread takes every (blocks * threads)th word. Word i is (i * multiplier + seed) ^ mask.
# `check` counts the words that are right, so a kernel that does not run cannot pass.
_KERNEL = """
.visible .entry {name}(.param .u64 start, .param .u32 words, .param .u32 seed, .param .u32 mask,
                       .param .u64 counter) {{
    .reg .pred %finished, %right;
    .reg .u32 %i, %stride, %threads, %words, %seed, %mask, %wanted, %found, %count, %t;
    .reg .u64 %start, %at, %counter;
    ld.param.u64 %start, [start];
    ld.param.u64 %counter, [counter];
    ld.param.u32 %words, [words];
    ld.param.u32 %seed, [seed];
    ld.param.u32 %mask, [mask];
    cvta.to.global.u64 %start, %start;
    cvta.to.global.u64 %counter, %counter;
    mov.u32 %threads, %ntid.x;
    mov.u32 %i, %ctaid.x;
    mov.u32 %t, %tid.x;
    mad.lo.u32 %i, %i, %threads, %t;
    mov.u32 %stride, %nctaid.x;
    mul.lo.u32 %stride, %stride, %threads;
    mov.u32 %count, 0;
NEXT:
    setp.ge.u32 %finished, %i, %words;
    @%finished bra END;
    mad.lo.u32 %wanted, %i, {multiplier}, %seed;
    xor.b32 %wanted, %wanted, %mask;
    mad.wide.u32 %at, %i, 4, %start;
    {each_word}
    add.u32 %i, %i, %stride;
    bra NEXT;
END:
    {at_the_end}
    ret;
}}
"""
PTX = ".version 6.3\n.target sm_60\n.address_size 64\n" + "".join(
    _KERNEL.format(name=name, multiplier=_MULTIPLIER, each_word=each_word, at_the_end=at_the_end)
    for name, each_word, at_the_end in (
        ("fill", "st.global.u32 [%at], %wanted;", ""),
        (
            "check",
            "ld.global.u32 %found, [%at]; setp.eq.u32 %right, %found, %wanted;"
            " @%right add.u32 %count, %count, 1;",
            "red.global.add.u32 [%counter], %count;",
        ),
    )
)


class CudaError(Exception):
    """A call failed, or gave a wrong result."""


class _Card:
    """The one visible card, through CUDA's driver API."""

    def __init__(self, driver_root: Path) -> None:
        load_errors = preload(driver_root, CUDA_LIBRARY)
        preload(driver_root, _COMPILER_LIBRARY)
        try:
            self._library = ctypes.CDLL(CUDA_LIBRARY)
        except OSError as error:
            raise CudaError("; ".join(load_errors) or str(error)) from error
        device = c_int()
        self._call("cuInit", c_uint(0))
        self._call("cuDeviceGet", byref(device), c_int(0))
        self._call("cuCtxCreate_v2", byref(c_void_p()), c_uint(0), device)

    def test(self, percent: int) -> int:
        """Returns how many bytes it has tested."""
        module, fill, check = c_void_p(), c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), PTX.encode())
        self._call("cuModuleGetFunction", byref(fill), module, b"fill")
        self._call("cuModuleGetFunction", byref(check), module, b"check")
        self._counter = self._allocate(4)
        free = c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        total_words = free.value * percent // 100 // 4
        if total_words < _SAMPLE_WORDS:
            raise CudaError(f"only {free.value} bytes of memory are free")
        chunk_words = min(total_words, _CHUNK_BYTES // 4)
        # Each has its own seed, so that two which share memory cannot both be right.
        chunks = [
            (self._allocate(4 * chunk_words), secrets.randbits(32))
            for _ in range(total_words // chunk_words)
        ]
        for mask in (0, _ALL_BITS):  # Every bit is 0 once, and 1 once.
            for start, seed in chunks:
                self._launch(fill, start, chunk_words, seed, mask)
            for start, seed in chunks:
                self._launch(check, start, chunk_words, seed, mask)
                if wrong := chunk_words - self._read(self._counter, 1)[0]:
                    raise CudaError(f"{wrong} words of memory read back wrong")
                sample = [(i * _MULTIPLIER + seed) & _ALL_BITS ^ mask for i in range(_SAMPLE_WORDS)]
                if self._read(start, _SAMPLE_WORDS) != sample:
                    raise CudaError("a copy from the card differs from what it should hold")
        return 4 * chunk_words * len(chunks)

    def _allocate(self, size_bytes: int) -> c_uint64:
        self._call("cuMemAlloc_v2", byref(start := c_uint64()), c_size_t(size_bytes))
        return start

    def _launch(self, kernel: c_void_p, start: c_uint64, *words_seed_mask: int) -> None:
        self._call("cuMemsetD32_v2", self._counter, c_uint(0), c_size_t(1))
        values = [start, *map(c_uint32, words_seed_mask), self._counter]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = map(c_uint, (_BLOCKS, 1, 1, _THREADS, 1, 1))
        self._call("cuLaunchKernel", kernel, *shape, c_uint(0), None, pointers, None)
        self._call("cuCtxSynchronize")

    def _read(self, start: c_uint64, words: int) -> list[int]:
        self._call("cuMemcpyDtoH_v2", copy := (c_uint32 * words)(), start, c_size_t(4 * words))
        return list(copy)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            self._library.cuGetErrorName(status, byref(name := ctypes.c_char_p()))
            raise CudaError(f"{function} gave {(name.value or b'error').decode()} ({status})")


def main(driver_root: Path, percent: int) -> int:
    status = NOT_STARTED
    try:
        card = _Card(driver_root)
        status = FAILED
        print(f"{card.test(percent) >> 20} MiB")
    except CudaError as error:
        print(error)
        return status
    return PASSED


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
