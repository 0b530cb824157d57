import json
import subprocess
import sys


def run_django_stomp(node, source, target):
    """What each of two listeners on `source` gets of four messages that are sent to `target`."""
    command = [sys.executable, "-m", "tests.peers.django_worker", str(node.port), source, target]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
