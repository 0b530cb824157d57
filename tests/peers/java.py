"""The Java programs that run on the libraries which `make test-peers` puts in .servers."""

import subprocess
from pathlib import Path

from tests.support.servers import Server, eventually, is_listening

_SERVERS = Path(__file__).parents[2] / ".servers"


class JavaServer(Server):
    """Compiles and runs the Main.java of a folder beside this file, with any other `sources`.

    The program's first argument is the port that it is to listen on.
    """

    def __init__(self, folder, program, *arguments, sources=()):
        super().__init__(folder)
        libraries, main = f"{_SERVERS / program}/*", Path(__file__).with_name(program) / "Main.java"
        compiler = ["javac", "-parameters", "-proc:none", "-cp", libraries, "-d", folder / "classes"]
        subprocess.run([*compiler, main, *sources], check=True)
        self._command = ["java", "-cp", f"classes:{libraries}", "Main", str(self.port), *arguments]

    def start(self):
        self.launch(self._command)
        eventually(lambda: self.process.poll() is not None or is_listening(self.port), timeout=120)
        return self.wait_until(lambda: True)
