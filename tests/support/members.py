"""Members on one machine, at 127.0.0.1 and the addresses after it."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support.calls import Api
from tests.support.servers import Broker, eventually, free_port

SECRET = "a secret of thirty-two characters"
PATIENCE = 60


class Members(contextlib.ExitStack):
    """Each member's STOMP and HTTP ports are on 127.0.0.1, where the tests' clients look for them."""

    def __init__(self, folder, count=3, **settings):
        super().__init__()
        self._folder = folder
        self.names = [f"127.0.0.{number}" for number in range(1, count + 1)]
        self.settings = {"peer_secret": SECRET, "peer_port": free_port(), "fsync": "no", **settings}
        self.nodes = {}

    def make(self, name, **settings):
        """Returns a member that has not been started. One of the same name has the same data folder."""
        own = {"peers": ",".join(self.names), "peer_name": name, "data_dir": self.data_of(name)}
        node = Broker(self._folder / name, http_port=free_port(), **own | self.settings | settings)
        self.push(node)
        self.nodes[name] = node
        return node

    def data_of(self, name):
        return self._folder / name / "data"

    def start(self, *names):
        """Starts these members together, or all, and waits until each is ready."""
        nodes = [self.nodes.get(name) or self.make(name) for name in names or self.names]
        with ThreadPoolExecutor(len(nodes)) as pool:
            list(pool.map(Broker.start, nodes))
        return self

    def wipe(self, name):
        shutil.rmtree(self.data_of(name))

    @property
    def running(self):
        return [node for node in self.nodes.values() if node.process and node.process.poll() is None]

    def standing(self):
        return Api(self.running[0]).do("GET", "members")

    def settle(self, can_survive=None):
        """Waits until the group can survive so many failures, or all that it can. Returns its primary."""
        wanted = len(self.names) // 2 if can_survive is None else can_survive

        def primary():
            standing = self.standing()
            primaries = [each["name"] for each in standing["items"] if each["role"] == "primary"]
            return standing["can_survive"] == wanted and primaries

        return eventually(primary, PATIENCE)[0]

    def others(self, *names):
        return [name for name in self.names if name not in names]
