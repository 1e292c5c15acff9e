"""Two hosts on one machine: network, host-name and mount namespaces, joined by a virtual cable."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from support.jobs import require, wait_for

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}


class Host:
    def __init__(self, name, folder):
        self.name, self.address = name, ADDRESSES[name]
        self.disk = folder / "disk"
        """The same path on both hosts, but each host's own."""
        self.disk.mkdir(exist_ok=True)
        # As on Debian, a host's own name resolves to loopback. That is what trips gloo.
        names = folder / f"{name}.hosts"
        lines = [f"{'127.0.1.1' if other == name else address} {other}\n" for other, address in ADDRESSES.items()]
        names.write_text("127.0.0.1 localhost\n" + "".join(lines))
        # The namespaces last as long as this process, which ends when its input is closed.
        self._keeper = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "cat"], stdin=subprocess.PIPE)
        self.pid = self._keeper.pid
        wait_for(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n", "the namespaces")
        self.run("hostname", name)
        self.run("mount", "--bind", names, "/etc/hosts")
        self.run("mount", "-t", "tmpfs", "tmpfs", self.disk)
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words, folder="/"):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={folder}", *map(str, words)]

    def function(self, function, folder):
        """The same for a forked job, which need not import torch again."""

        def moved():
            handles = [os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "mnt")]
            assert [ctypes.CDLL(None).setns(handle, 0) for handle in handles] == [0, 0, 0]
            os.chdir(folder)
            return function()

        return moved

    def run(self, *words):
        subprocess.run(self.command(*words), check=True)

    def from_outside(self, path):
        """Where this host's view of a path is, for the test."""
        return Path(f"/proc/{self.pid}/root{path}")

    def close(self):
        self._keeper.kill()
        self._keeper.communicate()


@contextlib.contextmanager
def two_hosts(folder):
    require("ip", "unshare", "nsenter", "hostname", root=True)
    with contextlib.ExitStack() as stack:
        alpha, beta = (stack.enter_context(contextlib.closing(Host(name, folder))) for name in ADDRESSES)
        alpha.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", beta.pid)
        for host in (alpha, beta):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "cable")
            host.run("ip", "link", "set", "cable", "up")
        yield alpha, beta
