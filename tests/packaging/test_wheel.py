"""The wheel holds all that a broker needs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.support.application import Application
from tests.support.rig import Rig
from tests.support.servers import Server, is_listening

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("broker", "frames", "hoofbeat")
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "hoofbeat-data")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


def search_path(target):
    return os.pathsep.join([str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])


class Installed(Server):
    """The `hoofbeat` command in `target`, with this environment's libraries."""

    def __init__(self, folder, target):
        super().__init__(folder)
        self._target = target

    def start(self):
        # -S skips the .pth files, through which an editable install would supply what the wheel lacks.
        command = [sys.executable, "-S", self._target / "bin" / "hoofbeat", "serve"]
        self.launch(
            [*command, "--port", str(self.port), "--http-port", "0"],
            {"PATH": os.environ["PATH"], "PYTHONPATH": search_path(self._target)},
        )
        return self.wait_until(lambda: is_listening(self.port))


def files_of_packages(root):
    paths = (path for package in PACKAGES for path in (root / package).rglob("*"))
    return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def run_pytest(folder, target, tests, *first_paths):
    with Application(folder, tests) as application:
        paths = os.pathsep.join([*first_paths, search_path(target)])
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": paths}
        application.launch([sys.executable, "-S", "-B", "-m", "pytest", "--strict-markers"], environment)
        assert application.process.wait(120) == 0, application.log
        return application.log


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A folder into which the wheel is installed."""
    folder = tmp_path_factory.mktemp("packaging")
    source, wheels, target = folder / "source", folder / "wheels", folder / "target"
    shutil.copytree(CHECKOUT, source, symlinks=True, ignore=NOT_SOURCE)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, source)
    (wheel,) = wheels.glob("hoofbeat-*.whl")
    pip("install", "--no-deps", "--no-index", "--no-compile", "--target", target, wheel)
    examples = {Path("broker/cli/examples", each.name) for each in (source / "conf").iterdir()}
    assert files_of_packages(target) == files_of_packages(source) | examples
    assert not (target / "tests").exists()
    shutil.rmtree(source)
    return target


@pytest.mark.slow
def test_a_wheel_installed_outside_the_checkout_serves_a_message(tmp_path, target):
    with Rig(tmp_path) as rig:
        broker = rig.enter_context(Installed(tmp_path / "run", target))
        rig.connect(broker).send("/queue/hay", "bale")

        assert rig.subscriber(broker, "/queue/hay").message().text == "bale"
        assert broker.terminate() == 0


def test_the_wheel_gives_the_examples_in_conf(tmp_path, target):
    def conf(*arguments):
        command = [sys.executable, "-S", target / "bin" / "hoofbeat", "conf", *arguments]
        return subprocess.check_output(
            command, cwd=tmp_path, env={"PYTHONPATH": search_path(target)}, text=True
        )

    assert conf().split() == sorted(each.name for each in (CHECKOUT / "conf").iterdir())
    assert conf("hoofbeat.service") == (CHECKOUT / "conf" / "hoofbeat.service").read_text()


def test_the_wheels_client_is_typed_and_works_beside_an_applications_modules(tmp_path, target):
    assert (target / "hoofbeat" / "py.typed").exists()
    for name in ("broker.py", "frames.py"):
        (tmp_path / name).write_text("raise ImportError('this is the application')")
    tests = """
        from hoofbeat import Producer, Worker

        def test_it(stomp_broker):
            Producer(stomp_broker.url).send("/queue/hay", "bale")
            worker = Worker("/queue/hay", lambda message: worker.stop(), stomp_broker.url)
            worker.run()
    """
    assert "1 passed" in run_pytest(tmp_path, target, tests)


def test_the_wheel_gives_pytest_the_fixture_that_the_manual_shows(tmp_path, target):
    page = (CHECKOUT / "docs" / "testing.rst").read_text()
    examples = [textwrap.dedent(each) for each in re.findall(r"code:: python\n((?:\n| {4}.*\n)+)", page)]
    assert "2 passed" in run_pytest(tmp_path, target, "".join(examples))


@pytest.mark.parametrize("first_paths", [[], ["."]], ids=["plain", "PYTHONPATH=."])
@pytest.mark.parametrize("module", ["broker.py", "broker/__init__.py"])
def test_the_plugin_and_an_applications_modules_do_not_hide_each_other(tmp_path, target, module, first_paths):
    for name in (module, "frames.py", "redis.py", "secrets.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("OWNER = 'the application'")
    tests = """
        import broker, stomp

        def test_it(stomp_broker):
            assert broker.OWNER == "the application"
            stomp.Connection([(stomp_broker.host, stomp_broker.port)]).connect(wait=True)
    """
    assert "1 passed" in run_pytest(tmp_path, target, tests, *first_paths)
