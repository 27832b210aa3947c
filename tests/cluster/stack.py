"""The Compose file's services on an engine, driven by the commands that a user would type."""

import json
import subprocess
import urllib.request
from urllib.parse import urlencode

from tests.cluster.programs import ROOT

RUN = "/runs/default"


class Stack:
    """Prints the containers' logs on the way out, and then removes the containers and their volumes."""

    def __init__(self, engine, *overrides, **variables):
        self._engine = engine
        self._command = [*engine.compose, *(f"--file={ROOT}/docker/{name}" for name in overrides)]
        inherited = {
            name: value for name, value in engine.environment.items() if not name.startswith("STOKER_")
        }
        self._environment = inherited | {"STOKER_PROMETHEUS_PORT": "0", **variables}  # 0: any free port
        self.trainers = [name for name in self.compose("config", "--services").split() if "trainer" in name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            print(self.compose("logs", "--timestamps", "--tail=5", "prometheus"))
            print(self.compose("logs", "--timestamps", "keygen", "loader", *self.trainers))
        finally:
            self.compose("down", "--volumes", "--timeout=0")

    def compose(self, *arguments, codes=(0,)):
        done = subprocess.run(
            [*self._command, *arguments], env=self._environment, capture_output=True, text=True
        )
        assert done.returncode in codes, f"compose {' '.join(arguments)}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def up(self):
        """Everything but Grafana, which has no stand-in."""
        self.compose("up", "--detach", "--no-build", "prometheus", *self.trainers)

    def containers(self, *services):
        return [
            json.loads(line) for line in self.compose("ps", "--all", "--format=json", *services).splitlines()
        ]

    def log(self):
        return self.compose("logs", "--no-log-prefix", *self.trainers)

    def status(self):
        """Read in a container of its own, so that it also works while the trainers are down."""
        volume = f"--volume={self._engine.project}_runs:/runs"
        container = ["run", "--rm", "--no-tty", volume, "keygen"]  # the service that has no network
        return json.loads(
            self.compose(*container, "stoker", "status", RUN, "--json", codes=(0, 3))
        )  # 3: failed

    def copy_run(self, folder):
        self.compose("cp", f"trainer:{RUN}", str(folder))
        return folder

    def values(self, expression):
        """Prometheus's answer, through its published port."""
        address = self.compose("port", "prometheus", "9090").strip()
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answer = self._engine.call(lambda: json.load(direct.open(url, timeout=30)))
        return [float(series["value"][1]) for series in answer["data"]["result"]]
