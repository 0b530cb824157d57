"""The `[archive]` table, and what the archive costs when it is off or cannot run."""

import subprocess
import sys

import pytest

from broker.config import load_settings
from broker.model.errors import StartupError


def config(folder, url):
    (path := folder / "hoofbeat.toml").write_text(f'[archive]\nurl = "{url}"\nmatch = [">"]\n')
    return path


def test_the_url_is_decoded_and_its_password_hidden(tmp_path):
    settings = load_settings(config(tmp_path, "mysql://me:s3cret%2F@[::1]/hay?ssl_ca=ca.pem"), {}, {})
    address = settings.archive.address
    assert (address.host, address.port, address.user, address.ssl_ca) == ("::1", 3306, "me", "ca.pem")
    assert address.password.get_secret_value() == "s3cret/"
    assert "s3cret" not in f"{settings!r} {address!r} {address}"


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:s3cret@localhost/hay",
        "mysql://me:s3cret@localhost",
        "mysql://me:s3cret/x@localhost/hay",
        "mysql://me:s3cret@localhost:port/hay",
        "mysql://me:s3cret@localhost/hay?ssl=true",
    ],
)
def test_a_bad_url_is_explained_and_not_quoted(tmp_path, url):
    with pytest.raises(StartupError, match="url") as refusal:
        load_settings(config(tmp_path, url), {}, {})
    assert "s3cret" not in str(refusal.value)


def without_the_driver(code, *arguments, folder):
    command = [sys.executable, "-c", f"import sys; sys.modules['pymysql'] = None; {code}", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30)


def test_nothing_needs_the_driver_while_the_archive_is_off(tmp_path):
    code = "import broker.cli, broker.process.node, broker.admin.api, broker.admin.metrics"
    assert without_the_driver(code, folder=tmp_path).stderr == ""


def test_a_missing_driver_is_explained(tmp_path):
    arguments = ("serve", "--config", config(tmp_path, "mysql://me@127.0.0.1/hay"))
    result = without_the_driver("from broker.cli import main; main()", *arguments, folder=tmp_path)
    assert result.returncode == 1
    assert 'pip install ".[mysql]"' in result.stderr
    assert "Traceback" not in result.stderr
