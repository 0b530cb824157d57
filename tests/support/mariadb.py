"""A real MariaDB on loopback, with its data in the test's folder."""

import contextlib
import getpass
import os
import shutil
import subprocess
from urllib.parse import quote

import pymysql

from tests.support.servers import Server

MARIADBD = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin:/usr/libexec") or "mariadbd"
PASSWORD = "s3cret/p@ss"


class MariaDB(Server):
    """`options` are the server's, with `_` for `-`.

    It has no grant tables, whose installer Debian ships apart from the server, so any login will do.
    """

    def __init__(self, folder, **options):
        super().__init__(folder)
        self.options = {
            "user": getpass.getuser(),
            "datadir": folder / "data",
            "tmpdir": folder,
            "socket": "socket",  # relative, since a socket's path has to be short
            "bind_address": "127.0.0.1",
            "port": self.port,
            "innodb_log_file_size": "16M",
            **options,
        }

    def start(self):
        options = [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]
        command = [MARIADBD, "--no-defaults", "--skip-grant-tables", *options]
        if not (data := self.options["datadir"]).exists():
            data.mkdir()  # InnoDB cannot recover from a crash until it has once shut down cleanly
            subprocess.run([*command, "--bootstrap"], input=b"", capture_output=True, check=True)
        self.launch(command)
        return self.wait_until(self._answers)

    def _answers(self):
        with contextlib.suppress(pymysql.OperationalError):
            return self.run("SELECT 1")
        return False

    def connect(self, database=None):
        return pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user="test",
            database=database,
            autocommit=True,
            ssl_disabled=True,
        )

    def run(self, statement, parameters=None, database=None):
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())

    def url(self, database, port=None):
        return f"mysql://hoofbeat:{quote(PASSWORD, safe='')}@127.0.0.1:{port or self.port}/{database}"
