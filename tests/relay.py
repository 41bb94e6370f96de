"""A TCP relay to a port on loopback that can be partitioned, either way, without closing a connection."""

import contextlib
import socket
import struct
import threading


class Relay:
    def __init__(self, port, listener=None):
        self._port, self._listener = port, listener or socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = "{}:{}".format(*self._listener.getsockname())
        self.forth, self.back = threading.Event(), threading.Event()
        self._open, self._swallowed = set(), set()
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, *ways):
        for way in ways or ("forth", "back"):
            getattr(self, way).clear()

    def heal(self):
        self.forth.set()
        self.back.set()

    def swallow(self):
        """The connections so far stay open and carry nothing more, as through a proxy that has lost them."""
        self._swallowed |= self._open

    def reset(self):
        """Forgets the connections so far, as a machine does that has rebooted."""
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RD)

    def close(self):
        self.heal()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.socket()
                if far.connect_ex(("127.0.0.1", self._port)):
                    near.close()
                    far.close()
                    continue
                self._open |= {near, far}
                for way in ((near, far, self.forth), (far, near, self.back)):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, sink, passable):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (content := source.recv(65536)) and passable.wait():
                if source not in self._swallowed:
                    sink.sendall(content)
        passable.wait()
        if source not in self._swallowed:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
        self._open.discard(source)
        source.close()
