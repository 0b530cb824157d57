"""The processes under test, and everything that they start."""

import asyncio
import contextlib
import ctypes
import os
import shlex
import signal
import socket
import subprocess
import time


def descendants(roots, groups=()):
    """{pid: name} of live processes that are, or descend from, a root or a member of a group."""
    table = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat") as stat:
            name, rest = stat.read().split("(", 1)[1].rsplit(")", 1)
            state, parent, group, *more = rest.split()
            if state != "Z" or int(more[14]) > 1:  # a zombie with live threads still holds its files
                table[int(pid)] = name, int(parent), int(group)
    found = {pid for pid in table if pid in roots or table[pid][2] in groups}
    while more := {pid for pid in table if table[pid][1] in found} - found:
        found |= more
    return {pid: table[pid][0] for pid in found}


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Process:
    def __init__(self, name, command, port, logs, host):
        self.name, self.argv, self.host, self.port = name, shlex.split(command), host, int(port)
        self.log, self.top, self.groups, self.woke = os.path.join(logs, name + ".log"), None, set(), 0

    def start(self):
        with open(self.log, "ab") as log:
            self.top = subprocess.Popen(
                self.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.groups.add(self.top.pid)

    def family(self):
        """Everything this command has started, orphans of earlier starts included."""
        ours = descendants({os.getpid()})
        family = {pid: name for pid, name in descendants((), self.groups).items() if pid in ours}
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                self.groups.add(os.getpgid(pid))
        return family


def listening(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


async def reap(processes):
    """Do init's job for the orphans we inherit, so that their pids really go away."""
    while True:
        await asyncio.sleep(0.02)
        _reap_the_dead(processes)


def _reap_the_dead(processes):
    with contextlib.suppress(ChildProcessError):
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            tops = [each.top for each in processes if each.top and each.top.pid == dead.si_pid]
            tops[0].wait() if tops else os.waitpid(dead.si_pid, 0)


def adopt_orphans():
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: orphans stay our descendants


def kill_descendants():
    for _ in range(100):
        if not (left := descendants({os.getpid()}).keys() - {os.getpid()}):
            break
        signal_all(left, signal.SIGKILL)
        time.sleep(0.05)
