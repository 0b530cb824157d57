"""A real Prometheus on loopback, which is the program that the variable PROMETHEUS names."""

import contextlib
import json
import os

from tests.support.calls import Api
from tests.support.servers import Server


class Prometheus(Server):
    """It scrapes the nodes every second as the job `hoofbeat`, and starts only if `rules` are sound."""

    def __init__(self, folder, nodes, rules):
        super().__init__(folder)
        self.settings = {"http_port": self.port}
        targets = [f"127.0.0.1:{node.settings['http_port']}" for node in nodes]
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "hoofbeat", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def start(self):
        self.launch([os.environ["PROMETHEUS"], f"--web.listen-address=127.0.0.1:{self.port}"])
        return self.wait_until(self._is_ready)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return Api(self).ask("GET", "/-/ready").status == 200
        return False

    def query(self, expression):
        """Returns the labels and the present value of each series that an expression gives."""
        results = Api(self).do("GET", "query", query=expression)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in results]
