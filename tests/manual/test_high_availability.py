"""Types the commands of docs/high-availability.rst into a shell for each machine, on loopback addresses."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from hoofbeat import Producer
from tests.support.servers import eventually, free_port

PAGE = (Path(__file__).parents[2] / "docs" / "high-availability.rst").read_text()
SECTIONS = {text.split("\n")[0]: text for text in re.split(r"\n(?=.+\n-{4,}\n)", PAGE)}
THREE = ["mq1", "mq2", "mq3"]
PATIENCE = 90
LARGE = "x" * 40_000  # A single broker keeps a body of this size in its page store.


class Machine:
    """A shell in a folder of its own. Its output, and that of its broker, goes to one file."""

    def __init__(self, folder, variables):
        folder.mkdir()
        self.folder, self._log, self._numbers = folder, folder / "log", itertools.count()
        self._served_from = 0  # The log of its latest broker begins here.
        with self._log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._shell = subprocess.Popen(
                ["bash"], cwd=folder, env=variables, text=True, start_new_session=True, **pipes
            )

    @property
    def log(self):
        return self._log.read_text()

    def is_ready(self):
        return "] ready " in self.log[self._served_from :]

    def type(self, command):
        """Begins a command. Returns a function that waits for it to succeed, and gives what it printed."""
        start, mark = len(self.log), f"status of command {next(self._numbers)}:"
        if "hoofbeat serve" in command:
            self._served_from = start
        print(f"{command}\necho {mark} $?", file=self._shell.stdin, flush=True)

        def finish():
            with contextlib.suppress(AssertionError):
                eventually(lambda: mark in self.log, PATIENCE)
            assert f"{mark} 0\n" in self.log, f"{self.folder.name}$ {command}\n{self.log}"
            return self.log[start:]

        return finish

    def close(self):
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()


class Reader(contextlib.ExitStack):
    """Follows the page, with loopback addresses, free ports and the test's folder in place of its own."""

    def __init__(self, folder):
        super().__init__()
        self.port, http_port, peer_port = free_port(), free_port(), free_port()
        self._stand_ins = {"10.0.0.": "127.0.0.", "/mnt/shared": str(folder)}
        self._stand_ins |= {":61613": f":{self.port}", ":8161": f":{http_port}"}
        settings = {"PORT": self.port, "HTTP_PORT": http_port, "PEER_PORT": peer_port, "FSYNC": "no"}
        variables = {f"HOOFBEAT_{name}": str(value) for name, value in settings.items()}
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.machines = {name: Machine(folder / name, variables) for name in [*THREE, "mq4", "mq5"]}
        for machine in self.machines.values():
            self.callback(machine.close)
        self.unread = {title for title, text in SECTIONS.items() if ".. code::" in text}

    def blocks_of(self, title):
        self.unread.discard(title)
        text = SECTIONS[title]
        for theirs, ours in self._stand_ins.items():
            text = text.replace(theirs, ours)
        return [textwrap.dedent(each) for each in re.findall(r"code:: \w+\n((?:\n| {4}.*\n)+)", text)]

    def follow(self, title):
        for block in self.blocks_of(title):
            self.type(block)

    def type(self, block):
        steps = re.findall(r"(?m)^([\w,]+)\$ ([^#].*)\n((?:(?![\w,]+\$ ).+\n)*)", block)
        assert steps
        if steps[0][0] == "each":
            steps = [(name, *rest) for name in THREE for _, *rest in steps]
        for where, command, shown in steps:
            names = THREE if where == "all" else where.split(",")
            if command.startswith("settled"):  # It would wait too, but at the cost of a process each second.
                self.await_ready(*names)
            for finish in [self.machines[name].type(command) for name in names]:
                printed = without_figures(finish())
                assert [line for line in without_figures(shown) if line not in printed] == []

    def run(self, name, command):
        return self.machines[name].type(command)()

    def await_ready(self, *names):
        for name in names:
            eventually(self.machines[name].is_ready, PATIENCE)


def without_figures(text):
    """The lines of some output, without the numbers and the widths of columns, which vary."""
    return [re.sub(r"\d[\d.,]*", "0", line).split() for line in text.splitlines()]


@pytest.mark.slow
def test_the_page_leads_from_a_single_broker_to_five_members(tmp_path):
    with Reader(tmp_path) as reader:
        reader.run("mq1", "hoofbeat serve &")
        reader.await_ready("mq1")
        with Producer(f"127.0.0.1:{reader.port}") as producer:
            producer.send("/queue/large", LARGE)
        assert LARGE.encode() not in b"".join(map(Path.read_bytes, tmp_path.glob("mq1/*/append*/*")))
        reader.follow("Convert a single broker")
        reader.follow("Start three members")
        shutil.rmtree(tmp_path / "mq1" / "hoofbeat-data" / "pages")

        reader.follow("Test a failover")
        exec(*reader.blocks_of("Connect clients"), {})
        for title in ("Move the primary", "Upgrade or restart", "Replace a member"):
            reader.follow(title)
        assert "the primary was moved" in reader.machines["mq1"].log

        backing_up, restoring = reader.blocks_of("Back up and restore")
        reader.type(backing_up)
        reader.run("mq1", "hoofbeat purge /queue/orders --yes")
        reader.type(restoring)

        starting, restarting = reader.blocks_of("Grow from three to five")
        reader.type(starting)
        reader.await_ready("mq4", "mq5")
        reader.type(restarting)

        assert "first order\n" in reader.run("mq2", "hoofbeat receive /queue/orders -n 1")
        assert LARGE in reader.run("mq3", "hoofbeat receive /queue/large -n 1")
        assert reader.unread == set()
        assert [name for name, machine in reader.machines.items() if "Traceback" in machine.log] == []
