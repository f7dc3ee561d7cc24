"""Ends a container's pause if the agent cannot.

A pause is a negative integer in the container's usage file, and would outlive an agent that was
killed. A helper process would be killed with it, so the kernel does the work: when a thread ends,
for whatever reason, Linux writes 0 to the address that the thread gave to set_tid_address(2). It
skips that for a process's last thread, so two threads give the integer's address.
"""

import ctypes
import mmap
import os
import platform
import threading
import time
from contextlib import suppress

_SET_TID_ADDRESS = {"x86_64": 218, "aarch64": 96}.get(platform.machine())
_PR_GET_TID_ADDRESS = 40
_ZERO = bytes(4)
_libc = ctypes.CDLL(None)


class PauseGuard:
    """Has 0 written at `offset` when it is released, or not renewed in time, or the agent dies.

    Raises `OSError` if that cannot be promised.
    """

    def __init__(self, fileno: int, offset: int, lease_seconds: float) -> None:
        self._offset, self._lease_seconds = offset, lease_seconds
        self._released = threading.Event()
        self.renew()
        start = offset - offset % mmap.PAGESIZE
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # A dying thread should not need a page fault.
        try:
            self._page = mmap.mmap(fileno, offset - start + len(_ZERO), flags, offset=start)
        except ValueError as error:  # The tenant has just cut the file.
            raise OSError(str(error)) from None
        self._fileno = os.dup(fileno)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._page)) + offset - start
        armed = threading.Barrier(3)
        self._threads = [
            threading.Thread(target=self._hold, args=(address, armed), daemon=True)
            for _ in range(2)
        ]
        for thread in self._threads:
            thread.start()
        try:
            armed.wait()
        except threading.BrokenBarrierError:
            self.release()
            raise OSError("this kernel would not end the pause if the agent died") from None

    @property
    def holds(self) -> bool:
        return not self._released.is_set()

    def renew(self) -> None:
        self._deadline = time.monotonic() + self._lease_seconds

    def release(self) -> None:
        self._released.set()
        for thread in self._threads:
            thread.join()
        self._write_zero()
        self._page.close()
        os.close(self._fileno)

    def _hold(self, address: int, armed: threading.Barrier) -> None:
        own = ctypes.c_void_p()  # The C library needs it back, to learn that the thread has ended.
        if not _SET_TID_ADDRESS or _libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(own), 0, 0, 0):
            armed.abort()
            return
        _libc.syscall(ctypes.c_long(_SET_TID_ADDRESS), ctypes.c_void_p(address))
        try:
            with suppress(threading.BrokenBarrierError):
                armed.wait()
            while time.monotonic() < self._deadline:
                if self._released.wait(self._deadline - time.monotonic()):
                    break
            self._released.set()
            self._write_zero()
        finally:
            _libc.syscall(ctypes.c_long(_SET_TID_ADDRESS), own)

    def _write_zero(self) -> None:
        with suppress(OSError):
            os.pwrite(self._fileno, _ZERO, self._offset)
