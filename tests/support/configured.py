"""A redis-server that is set up from one of the examples in conf/."""

import contextlib
import re
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers import REDIS_SERVER, Server, free_port

CONF = Path(__file__).parents[2] / "conf"


class Configured(Server):
    """A redis-server with a file of its own, which it may rewrite.

    `tls` has the paths `cert`, `key` and `root`. With it, brokers and other servers reach this one by TLS on
    `public_port`, while `client` keeps to the plain `port`.
    """

    def __init__(self, folder, example, password, *flags, tls=None):
        super().__init__(folder)
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self._file, self._flags = folder / "server.conf", flags
        self._file.write_text(re.sub(r"(?m)^port \d+$", f"port {self.port}", example))
        if password:
            self.configure(f'requirepass "{password}"')
        self.public_port = free_port() if tls else self.port
        if tls:
            self.configure(
                f"tls-port {self.public_port}",
                f'tls-cert-file "{tls.cert}"',
                f'tls-key-file "{tls.key}"',
                f'tls-ca-cert-file "{tls.root}"',
                "tls-auth-clients no",
                "tls-replication yes",
                "tls-cluster yes",
            )

    def configure(self, *lines):
        """Add to the file, for the next start."""
        self._file.write_text("\n".join([self._file.read_text(), *lines, ""]))

    def start(self):
        self.spawn()
        return self.await_start()

    def spawn(self):
        self.launch([REDIS_SERVER, str(self._file), *self._flags])

    def await_start(self):
        return self.wait_until(self._answers)

    def _answers(self):
        with contextlib.suppress(redis.RedisError):
            return self.client.ping()
        return False


class Group(contextlib.ExitStack):
    """Servers that `_start` starts on entering. If that fails, those that did start are stopped."""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self
