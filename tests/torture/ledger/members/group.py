"""Starts the members on their machines, and asks them about the group."""

import asyncio
import http.client
import json
import os
import shlex
import signal
from pathlib import Path
from time import monotonic as now

from tests.support.servers import HOOFBEAT
from tests.torture.ledger.members.machines import Disk, Router
from tests.torture.ledger.processes import Process, signal_all
from tests.torture.ledger.waiting import Abort, until

_STOMP_PORT, _HTTP_PORT = 61613, 8161


def _address(number):
    return f"10.0.0.{number + 1}"


def commands(opt):
    """Returns each member's command and port, as --node would give them."""
    peers = [_address(number) for number in range(opt.members)]
    settings = [f"HOOFBEAT_PEER_SECRET={os.urandom(16).hex()}", "HOOFBEAT_ALLOW_ANONYMOUS=true"]
    serve = ["env", *settings, *HOOFBEAT, "serve", "--peers", ",".join(peers)]
    return [(shlex.join([*serve, "--host", host]), _STOMP_PORT) for host in peers]


class Member(Process):
    def __init__(self, number, opt, router):
        super().__init__(f"member{number + 1}", *opt.node[number], opt.logs, _address(number))
        namespace = Path(opt.logs, f"{self.name}-network")
        router.attach(self.name, self.host, namespace)
        self.disk = Disk(Path(opt.logs, f"{self.name}-disk"))
        self.argv = ["nsenter", f"--net={namespace}", *self.argv, "--data-dir", str(self.disk.folder)]

    def child(self, *, is_sentinel):
        """Returns the pids of its Sentinel or of its Redis, which has several while it forks."""
        found = []
        for pid, name in self.family().items():
            if name.startswith(("redis-", "valkey-")):
                try:
                    title = Path(f"/proc/{pid}/cmdline").read_bytes()
                except OSError:  # A fork has just ended.
                    continue
                if (b"[sentinel]" in title or b"--sentinel" in title) == is_sentinel:
                    found.append(pid)
        if not found:
            raise Abort(f"{self.name} has no {'Sentinel' if is_sentinel else 'Redis'}")
        return found

    def copy_disk(self):
        """Copies the data folder as a snapshot would, with nothing written meanwhile."""
        family = self.family()
        signal_all(family, signal.SIGSTOP)
        self.disk.copy()
        signal_all(family, signal.SIGCONT)

    async def get(self, path):
        """Returns the status and the body of the answer. The status is None if there is no answer."""
        return await asyncio.to_thread(self._get, path)

    def _get(self, path):
        connection = http.client.HTTPConnection(self.host, _HTTP_PORT, timeout=3)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return None, repr(error)
        finally:
            connection.close()


class Group:
    """Takes the place of a `Site`."""

    store = cluster = None

    def __init__(self, opt):
        self.opt, self.router = opt, Router()
        self.nodes = [Member(number, opt, self.router) for number in range(opt.members)]
        self.processes = [*self.nodes]
        self.minority = (opt.members - 1) // 2

    async def start_redis(self):
        """Does nothing, since each member starts its own."""

    def stop_relays(self):
        """Does nothing, since the router needs none."""

    async def primary(self):
        """Returns the primary if all members agree on it, are ready, and say that a minority may fail.

        Otherwise it returns None, and `views` has what they said.
        """
        self.views = await asyncio.gather(*map(self._view, self.nodes))
        primaries = set(self.views)
        return next((each for each in self.nodes if primaries == {each.host}), None)

    async def _view(self, member):
        """Returns the primary's address if the member finds the group whole, and otherwise what it says."""
        for path in "/readyz", "/api/v1/members":
            status, body = await member.get(path)
            if status != 200:
                return f"{member.name} {path}: {status} {body.strip()}"
        view = json.loads(body)
        roles = sorted((each["role"], each["name"]) for each in view["items"])
        whole = ["primary"] + ["replica"] * (len(self.nodes) - 1)
        if view["can_survive"] == self.minority and [role for role, _ in roles] == whole:
            return roles[0][1]
        return f"{member.name}: can survive {view['can_survive']}, {roles}"

    async def wait_until_whole(self):
        """Returns the primary, once the group can survive the failure of a minority."""
        end = now() + self.opt.patience
        while not (primary := await self.primary()):
            for member in self.nodes:
                if member.top.poll() is not None:
                    raise Abort(f"{member.name} exited with {member.top.returncode}; see {member.log}")
            if now() > end:
                raise Abort(f"the group is not whole after {self.opt.patience} s: {self.views}")
            await asyncio.sleep(0.3)
        return primary

    async def switch_over(self, member):
        """Runs `hoofbeat switchover` against a member, and returns when it has ended."""
        words = [*HOOFBEAT, "switchover", "--url", f"http://{member.host}:{_HTTP_PORT}"]
        command = Process("switchover", shlex.join(words), 0, self.opt.logs, member.host)
        self.processes.append(command)  # This keeps its exit status from the reaper.
        command.start()
        await until(lambda: command.top.poll() is not None, self.opt.patience)
        self.processes.remove(command)
        if command.top.returncode != 0:
            raise Abort(f"hoofbeat switchover ended with {command.top.returncode}; see {command.log}")
