"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatch
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.servers import Server, eventually, free_port, is_listening

BUCKET, KEY_ID, SECRET = "backlog", "hoofbeat-tests", "a/secret+for/tests"
# A client that lacked these would ask a metadata address for some.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
_HOST = "127.0.0.1"
_PARTS = ("master", "volume", "filer", "s3")


def _user(key_id, *actions):
    return {"name": key_id, "credentials": [{"accessKey": key_id, "secretKey": SECRET}], "actions": actions}


class S3(Server):
    """It has one bucket."""

    def __init__(self, folder):
        super().__init__(folder)
        self.endpoint = f"http://{_HOST}:{self.port}"
        ports = {f"{part}.port{kind}": free_port() for part in _PARTS for kind in ("", ".grpc")}
        self._options = {
            **ports,
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "ip": _HOST,
            "ip.bind": _HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "master.electionTimeout": "1s",
            "volume.max": 100,
            "dir": folder,
            "filer.localSocket": "filer.sock",  # These are relative, since a socket's path has to be short.
            "s3.localSocket": "s3.sock",
            "s3.config": folder / "users.json",
        }
        users = [_user(KEY_ID, "Read", "Write", "List")]  # For an admin, it would make any missing bucket.
        self._options["s3.config"].write_text(json.dumps({"identities": users}))

    def start(self):
        is_new, environment = not self.process, {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        options = [f"-{name}={value}" for name, value in self._options.items()]
        self.launch(["weed", "server", "-s3", *options], environment)
        eventually(lambda: self.process.poll() is not None or is_listening(self.port), 90)
        if is_new:
            master = f"-master={_HOST}:{self._options['master.port']}.{self._options['master.port.grpc']}"
            order = f"s3.bucket.create -name {BUCKET}\n".encode()
            subprocess.run(["weed", "shell", master], input=order, env=environment, check=True, timeout=60)
        return self.wait_until(self._takes_writes)

    def _takes_writes(self):
        with contextlib.suppress(BaseError, OSError):
            return self.prefix("probe").client.put("probe", os.urandom(5000))
        return False

    def __exit__(self, *_):
        super().__exit__()
        for part in _PARTS:  # No option moves these.
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._options[f'{part}.port.grpc']}.sock").unlink(
                missing_ok=True
            )

    def prefix(self, name, bucket=BUCKET):
        client = S3Store(
            bucket,
            prefix=name,
            endpoint=self.endpoint,
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0, "retry_timeout": timedelta(seconds=5)},
        )
        return Prefix(f"s3://{bucket}/{name}?endpoint={self.endpoint}", client)


@dataclass
class Prefix:
    """A page store. It and its objects have as much of `Path` as tests need to treat it like a folder."""

    url: str
    client: S3Store

    def __str__(self):
        return self.url

    def glob(self, pattern):
        found = (Object(self.client, each["path"]) for chunk in self.client.list() for each in chunk)
        return [each for each in found if fnmatch(each.key, pattern)]


@dataclass
class Object:
    client: S3Store
    key: str

    @property
    def name(self):
        return self.key.rpartition("/")[2]

    def read_bytes(self):
        return bytes(self.client.get(self.key).bytes())

    def write_bytes(self, data):
        self.client.put(self.key, bytes(data))

    def unlink(self):
        self.client.delete(self.key)
