"""One client's way to a NATS server, which a test can cut and mend."""

import contextlib
import socket
import socketserver
import threading


class Cable(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"nats://127.0.0.1:{self.server_address[1]}"
        self._port, self._is_cut, self._ends = port, False, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()

    def cut(self):
        self._is_cut = True
        while self._ends:
            _hang_up(self._ends.pop())

    def mend(self):
        self._is_cut = False

    def finish_request(self, near, _):
        self._ends.append(near)
        if self._is_cut:
            return
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as far,
        ):
            back = threading.Thread(target=_copy, args=(far, near), daemon=True)
            back.start()
            _copy(near, far)
            back.join()


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    _hang_up(target)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
