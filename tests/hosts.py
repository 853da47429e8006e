"""Several hosts on one machine, for what crosses a network."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path


class Hosts:
    """Network namespaces on a bridge, which is in a namespace of its own too."""

    def __init__(self, names):
        self._tag = f"baton-{os.getpid()}"
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}

    def __enter__(self):
        self._ip(f"netns add {self._tag}-switch")
        self._ip(f"-n {self._tag}-switch link add bridge0 up type bridge")
        for name, address in self.addresses.items():
            self._ip(f"netns add {self._tag}-{name}")
            self._ip(
                f"-n {self._tag}-switch link add {name} up master bridge0 type veth peer eth0 netns {self._tag}-{name}"
            )
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self._ip(f"-n {self._tag}-{name} {command}")
        return self

    def __exit__(self, *_):
        for name in ("switch", *self.addresses):
            self._ip(f"netns delete {self._tag}-{name}")

    def prefix(self, name):
        return ["ip", "netns", "exec", f"{self._tag}-{name}"]

    @contextmanager
    def entered(self, name):
        """Sockets that this thread opens meanwhile are on that host."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/run/netns/{self._tag}-{name}").open() as there:
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def connect(self, name, is_connected):
        self._ip(f"-n {self._tag}-switch link set {name} {'master bridge0' if is_connected else 'nomaster'}")

    def _ip(self, command):
        subprocess.run(["ip", *command.split()], check=True)


def can_make_namespaces():
    return bool(shutil.which("ip")) and not subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
