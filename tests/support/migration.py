"""Runs `hoofbeat migrate` into a broker of its own, and kills it at chosen moments."""

import json
import os
import pty
import subprocess
from subprocess import PIPE

from tests.support.proxy import Proxy
from tests.support.servers import HOOFBEAT, eventually, free_port


class Migration:
    def __init__(self, rig, source, **settings):
        self.source_url = f"stomp://guest:guest@127.0.0.1:{source.port}"
        self.target = rig.broker(http_port=(port := free_port()), **settings)
        self._rig = rig
        self._proxy = rig.enter_context(Proxy(port))

    def hoofbeat(self, *arguments, stdin=subprocess.DEVNULL, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOOFBEAT_")}
        environment = {**inherited, "HOOFBEAT_URL": f"http://127.0.0.1:{self._proxy.port}", **variables}
        process = subprocess.Popen(
            [*HOOFBEAT, *arguments],
            env=environment,
            stdin=stdin,
            stdout=PIPE,
            stderr=PIPE,
            text=True,
        )
        self._rig.enter_context(process)
        self._rig.callback(process.kill)
        return process

    def output(self, *arguments, status=0, **variables):
        process = self.hoofbeat(*arguments, **variables)
        text = "".join(process.communicate(timeout=300))
        assert process.returncode == status, text
        assert "Traceback" not in text, text
        return text

    def start(self, *arguments):
        return self.hoofbeat("migrate", self.source_url, *arguments, "--yes")

    def run(self, *arguments, **options):
        return self.output("migrate", self.source_url, "--idle", "0.7", *arguments, "--yes", **options)

    def back(self, *arguments):
        """Returns the arguments of a move in the other direction, for `output` or `hoofbeat`."""
        ours = f"stomp://127.0.0.1:{self.target.port}"
        return "migrate", ours, "--into", self.source_url, "--idle", "0.7", *arguments, "--yes"

    def kill_before_a_cancel(self, *arguments):
        """Move back until a job has been sent there and is about to be cancelled here, and SIGKILL."""
        trap = self._proxy.catch_request(b"DELETE /api/v1/scheduled/")
        self._kill(self.hoofbeat(*self.back(*arguments)), trap)

    def decline(self, *arguments):
        """Answer no at a terminal. Returns what the command had said when it asked."""
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
            keys.write(b"n\n")
            text = self.output("migrate", self.source_url, *arguments, status=1, stdin=stdin)
        said, question, _ = text.partition("Take the messages")
        assert question, text
        return said

    def kill_at(self, text, *arguments, stored=True):
        """Run until the request that holds `text` has been answered, or only sent, and SIGKILL."""
        trap = (self._proxy.catch_reply if stored else self._proxy.catch_request)(text.encode())
        self.kill_in(trap, *arguments)

    def kill_in(self, trap, *arguments):
        self._kill(self.start(*arguments), trap)

    def _kill(self, process, trap):
        eventually(lambda: trap._sprung or process.poll() is not None, timeout=200)
        assert process.poll() is None, process.communicate()
        process.kill()
        process.wait()
        trap.cut()

    def messages(self, queue):
        return [
            json.loads(line) for line in self.output("export", queue).splitlines() if line.startswith("{")
        ]

    def bodies(self, queue):
        return [message["body"] for message in self.messages(queue)]

    def jobs(self):
        """The scheduler's jobs, without the queues' delayed messages, whose ids have an @."""
        listed = json.loads(self.output("scheduled", "--json"))
        return [each for each in listed if "@" not in each["job"]["id"]]


class Recorder(Proxy):
    """A proxy that keeps what its clients have sent."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.requests = []

    def _trap_for(self, request):
        self.requests.append(request)
