"""Faults that the kernel makes: lost packets, a full disk and a dead mount. They need root."""

import contextlib
import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000
ADDRESSES = {"host": "192.0.2.2", "hub": "192.0.2.1"}
_LIBC = ctypes.CDLL(None, use_errno=True)


def _run(line, **options):
    subprocess.run(line.split(), check=True, **options)


class Network:
    """Two namespaces, `host` and `hub`, joined by a cable and with no way out."""

    def __init__(self, stack):
        self._spaces = spaces = {side: f"strata-{os.getpid()}-{side}" for side in ADDRESSES}
        for space in spaces.values():
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        _run(f"ip -n {spaces['host']} link add eth0 type veth peer name eth0 netns {spaces['hub']}")
        for side, space in spaces.items():
            for words in (f"address add {ADDRESSES[side]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _run(f"ip -n {space} {words}")

    @contextlib.contextmanager
    def inside(self, side):
        """Sockets and processes that this thread makes meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._spaces[side]}") as away:
            assert _LIBC.setns(away.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert _LIBC.setns(home.fileno(), CLONE_NEWNET) == 0

    @contextlib.contextmanager
    def losing_packets(self, *senders):
        """They go to a hardware address that nobody has, so the sender is told nothing."""
        entries = [(self._spaces[side], ADDRESSES["hub" if side == "host" else "host"]) for side in senders]
        for space, peer in entries:
            _run(f"ip -n {space} neighbour replace {peer} dev eth0 lladdr 02:00:00:00:00:01 nud permanent")
        yield
        for space, peer in entries:
            _run(f"ip -n {space} neighbour delete {peer} dev eth0")


def small_disk(stack, folder):
    folder.mkdir()
    _run(f"mount -t tmpfs -o size=32m tmpfs {folder}")
    stack.callback(_run, f"umount --lazy {folder}")


@contextlib.contextmanager
def filled(folder):
    with (folder / "filler").open("wb", buffering=0) as filler, contextlib.suppress(OSError):
        while filler.write(bytes(2**20)):
            pass
    assert not os.statvfs(folder).f_bavail
    yield
    (folder / "filler").unlink()


@contextlib.contextmanager
def dead_mount(folder):
    """A FUSE file system whose server never answers, so that whatever looks there waits, as on NFS."""
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0"
        assert _LIBC.mount(b"dead", bytes(folder), b"fuse", 0, options.encode()) == 0, ctypes.get_errno()
        try:
            yield
        finally:
            _LIBC.umount2(bytes(folder), 2)  # MNT_DETACH
