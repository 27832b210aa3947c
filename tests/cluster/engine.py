"""A Docker engine that has the Compose file's images: this machine's, or else one that the check starts."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.cluster import debian, stand_ins
from tests.cluster.programs import ROOT, eventually, program
from tests.network import Namespace

SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
BUILT = [name for name, service in SERVICES.items() if "build" in service]
PROMETHEUS = SERVICES["prometheus"]["image"]


class Engine:
    """`call(function)` runs a function on the network where the engine publishes ports."""

    def __init__(self, project, environment, compose, call=lambda function: function()):
        self.project, self.environment, self.call = project, environment, call
        self.compose = [*compose, f"--project-name={project}", f"--env-file={os.devnull}"]
        self.compose.append(f"--file={ROOT}/docker/compose.yaml")

    def run(self, *command):
        subprocess.run(command, env=self.environment, check=True)


def machine_engine_pulls():
    return shutil.which("docker") and _succeeds("docker", "pull", PROMETHEUS)


@contextlib.contextmanager
def machine_engine(project):
    compose = (
        ["docker", "compose"] if _succeeds("docker", "compose", "version") else [program("docker-compose")]
    )
    engine = Engine(project, dict(os.environ), compose)
    try:
        engine.run(*engine.compose, "build", *BUILT)
        yield engine
    finally:
        _succeeds("docker", "image", "rm", *(f"{project}-{name}" for name in BUILT))


@contextlib.contextmanager
def own_engine(project):
    """Debian's dockerd with stand-in images. Nothing in it can reach the machine's network."""
    if os.geteuid() or not shutil.which("apt-get"):
        pytest.fail("needs a Docker engine that can pull images, or else root on Debian", pytrace=False)
    subprocess.run([ROOT / ".ci/tools"], check=True)  # for Compose and iproute2
    compose = program("docker-compose")
    debian.unpack()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket needs a short path
        archives = stand_ins.build(folder)
        stack.callback(_remove_cgroups, project)
        host = stack.enter_context(contextlib.closing(Namespace()))
        environment = debian.environment() | {"DOCKER_HOST": f"unix://{folder}/docker.sock"}
        _start_daemon(host, folder, project, environment)

        engine = Engine(project, environment, [compose], host.call)
        for archive in archives.values():
            engine.run("docker", "load", "--quiet", f"--input={archive}")
            archive.unlink()
        engine.run("docker", "tag", "localhost/prometheus", PROMETHEUS)
        for name in BUILT:
            engine.run("docker", "tag", "localhost/stoker", f"{project}-{name}")
        yield engine


def _start_daemon(host, folder, project, environment):
    settings = {
        "hosts": [environment["DOCKER_HOST"]],
        "data-root": f"{folder}/data",
        "deprecated-key-path": f"{folder}/key.json",  # or dockerd writes to /etc/docker
        "containerd": f"{folder}/containerd.sock",
        "cgroup-parent": project,  # relative, so that the limits on this process also bind the containers
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    # The containerd that dockerd would start by itself writes to /opt.
    (folder / "containerd.toml").write_text(
        f'root = "{folder}/containerd"\ndisabled_plugins = ["cri", "opt"]\n'
    )
    script = """
        mount -t tmpfs tmpfs /run
        ip link set lo up
        containerd --config containerd.toml --address "$PWD/containerd.sock" &
        exec dockerd --config-file daemon.json
    """
    with (folder / "log").open("w") as log:
        command = debian.confined("sh", "-ec", script)
        daemon = host.start(*command, cwd=folder, env=environment, stdout=log, stderr=log)

    def answers():
        assert daemon.poll() is None, (folder / "log").read_text()
        return _succeeds("docker", "version", env=environment)

    eventually(answers)


def _remove_cgroups(name):
    """The engine makes a cgroup in each hierarchy, which no namespace takes away."""

    def removed():
        found = [path for top in Path("/sys/fs/cgroup").rglob(name) for path in top.glob("**/")]
        for path in sorted(found, reverse=True):
            with contextlib.suppress(OSError):  # busy, until its killed processes have gone
                path.rmdir()
        return not found

    eventually(removed)


def _succeeds(*command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0
