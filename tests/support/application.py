"""Another project's test suite, for pytest to run in a process of its own."""

import textwrap

from tests.support.servers import Server


class Application(Server):
    def __init__(self, folder, tests):
        super().__init__(folder)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_application.py").write_text(textwrap.dedent(tests))

    def start(self):
        """The test chooses the command, and calls `launch`."""
        return self
