"""Makes the members' machines: a network namespace and a small disk for each, and a router between them.

The ledger first encloses itself in new network, mount and PID namespaces. Nothing that it makes there shows
outside, and the kernel removes all of it, with every process, when the ledger ends in any way.

The ledger's own network namespace is the router. A partition is a rule there that drops packets in silence,
as a dead switch does. The ledger's clients are on the router, so they reach both sides of every partition.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.torture.ledger.waiting import Abort

_ROUTER = "10.0.0.254"
_STORE_PORTS = "61680-61681"  # A member's Redis and Sentinel listen on these.
_DISK_SIZE = 2**30
_OUTSIDE = "LEDGER_OUTER_NETWORK"  # This variable names the network namespace that the ledger has left.
_PR_SET_PDEATHSIG = 1
_TRIAL = (
    "ip link add name near type veth peer name far && mount -t tmpfs trial /tmp && nsenter --version"
    f" && ip rule add from {_ROUTER} ipproto tcp dport {_STORE_PORTS} blackhole"
    " && echo 1 > /proc/sys/net/ipv4/ip_forward"
)


def _unshare():
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]


def obstacle():
    """Returns why namespaces cannot be made on this machine, or None if they can."""
    if missing := [name for name in ("unshare", "nsenter", "mount", "ip") if not shutil.which(name)]:
        return f"{missing[0]} is not on PATH; it takes Linux, with util-linux and iproute2"
    trial = subprocess.run([*_unshare(), "sh", "-c", _TRIAL], capture_output=True, text=True)
    return f"network namespaces cannot be made here: {trial.stderr.strip()}" if trial.returncode else None


def is_enclosed():
    return _OUTSIDE in os.environ and os.environ[_OUTSIDE] != os.readlink("/proc/self/ns/net")


def run_enclosed():
    """Runs this program again in namespaces of its own, and returns its exit status."""
    with subprocess.Popen(
        [*_unshare(), sys.executable, *sys.orig_argv[1:]],
        env={**os.environ, _OUTSIDE: os.readlink("/proc/self/ns/net")},
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
    ) as ledger:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the ledger too, which then reports.
        return ledger.wait()


def _run(*command, lines=()):
    """Blocks, since the ledger's reaper would take the exit status of a command that ran in a thread."""
    done = subprocess.run(command, input="\n".join([*lines, ""]), capture_output=True, text=True)
    if done.returncode:
        raise Abort(f"{' '.join(map(str, [*command, *lines]))} failed: {done.stderr.strip()}")


class Router:
    def __init__(self):
        assert is_enclosed(), "the machine's own network must not be changed"
        self._rules = []
        _run("ip", "-batch", "-", lines=["link set lo up", f"address add {_ROUTER}/32 dev lo"])
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def attach(self, name, address, namespace):
        """Makes a network namespace, which the file `namespace` holds, with one link that leads here."""
        namespace.touch()
        _run("unshare", f"--net={namespace}", "true")
        here = [
            f"link add name {name} type veth peer name eth0 netns {namespace}",
            f"link set {name} up",
            f"route add {address}/32 dev {name} src {_ROUTER}",
        ]
        there = [
            "link set lo up",
            f"address add {address}/32 dev eth0",
            "link set eth0 up",
            f"route add default via {_ROUTER} dev eth0 onlink",
        ]
        _run("ip", "-batch", "-", lines=here)
        _run("nsenter", f"--net={namespace}", "ip", "-batch", "-", lines=there)

    def drop(self, ways, *, only_calls=False):
        """Drops the packets that go each of these ways, which are pairs of members: from, and to.

        With `only_calls` it acts as a firewall does: the second member can still call the first.
        """
        ports = f"ipproto tcp dport {_STORE_PORTS}" if only_calls else ""
        rules = [f"from {source.host} to {target.host} {ports} blackhole" for source, target in ways]
        _run("ip", "-batch", "-", lines=[f"rule add {rule}" for rule in rules])
        self._rules += rules

    def heal(self):
        rules, self._rules = self._rules, []
        if rules:
            _run("ip", "-batch", "-", lines=[f"rule del {rule}" for rule in rules])


class Disk:
    """Holds a member's data folder on a tmpfs, and keeps copies of the folder elsewhere."""

    def __init__(self, path):
        self._path, self._filler = path, path / "filler"
        self.folder, self.copies = path / "data", []
        path.mkdir()
        _run("mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "disk", path)

    def wipe(self):
        shutil.rmtree(self.folder)

    def copy(self):
        self.copies.append(self._path.with_name(f"{self._path.name}-copy{len(self.copies)}"))
        _run("cp", "-a", self.folder, self.copies[-1])

    def put_back(self, copy):
        self.wipe()
        _run("cp", "-a", copy, self.folder)

    def shrink(self):
        """Leaves so little room that `fill` is quick."""
        self._resize(shutil.disk_usage(self._path).used + 2**23)

    def fill(self):
        """Takes all the room that there is now, as another program's runaway log would."""
        with self._filler.open("ab", buffering=0) as filler:
            while shutil.disk_usage(self._path).free:
                try:
                    filler.write(bytes(2**20))
                except OSError:  # The member has taken the last of it.
                    return

    def make_room(self):
        self._resize(_DISK_SIZE)
        self._filler.unlink()

    def _resize(self, size):
        _run("mount", "-o", f"remount,size={size}", self._path)
