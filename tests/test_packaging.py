"""The wheel holds all that a broker needs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.rig import Rig
from tests.support.servers import Server, is_listening

CHECKOUT = Path(__file__).parent.parent
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "hoofbeat-data")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


class Installed(Server):
    """The `hoofbeat` command in `target`, with this environment's libraries."""

    def __init__(self, folder, target):
        super().__init__(folder)
        self._target = target

    def start(self):
        paths = [str(self._target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
        # -S skips the .pth files, through which an editable install would supply what the wheel lacks.
        command = [sys.executable, "-S", self._target / "bin" / "hoofbeat", "serve"]
        self.launch(
            [*command, "--port", str(self.port), "--http-port", "0"],
            {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(paths)},
        )
        return self.wait_until(lambda: is_listening(self.port))


def files_of_packages(root):
    paths = (path for package in ("broker", "frames") for path in (root / package).rglob("*"))
    return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def test_a_wheel_installed_outside_the_checkout_serves_a_message(tmp_path):
    source, wheels, target = tmp_path / "source", tmp_path / "wheels", tmp_path / "target"
    shutil.copytree(CHECKOUT, source, ignore=NOT_SOURCE)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, source)
    (wheel,) = wheels.glob("hoofbeat-*.whl")
    pip("install", "--no-deps", "--no-index", "--no-compile", "--target", target, wheel)
    assert files_of_packages(target) == files_of_packages(source)
    assert not (target / "tests").exists()
    shutil.rmtree(source)

    with Rig(tmp_path) as rig:
        broker = rig.enter_context(Installed(tmp_path / "run", target))
        rig.connect(broker).send("/queue/hay", "bale")

        assert rig.subscriber(broker, "/queue/hay").message().text == "bale"
        assert broker.terminate() == 0
