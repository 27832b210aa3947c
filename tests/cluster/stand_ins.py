"""Builds the images where none can be pulled, from the sources that apt and pip are configured with.

buildah builds them, since the check's own engine has no network. Its layers are kept in `.tools/engine`.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.cluster import debian
from tests.cluster.programs import ROOT

POLICY = f"--signature-policy={debian.UNPACKED}/etc/containers/policy.json"
PIP_SETTINGS = ("cert", "find-links", "index-url", "proxy", "trusted-host")


def build(folder):
    """Archives for `docker load` in `folder`, by the names of their images: Stoker and Prometheus."""
    if "localhost/debian:minimal" not in _buildah("images", "--format={{.Name}}:{{.Tag}}"):
        _bootstrap(folder / "debian")
    recipe = Path(__file__).with_name("stand_ins.Dockerfile")
    for name in "python", "prometheus":
        _build(name, recipe, f"--target={name}")

    # buildah 1.28 does not look for a stage whose name is in a variable.
    text = (ROOT / "docker/Dockerfile").read_text().replace("FROM ${VARIANT}", "FROM cpu")
    (folder / "Dockerfile").write_text(re.sub(r"FROM python:\S+", "FROM localhost/python", text))
    _build("stoker", folder / "Dockerfile", *_pip_options(folder))
    _buildah("rmi", "--prune")  # the layers of earlier sources

    archives = {f"localhost/{name}": folder / f"{name}.tar" for name in ("stoker", "prometheus")}
    for image, archive in archives.items():
        _buildah("push", POLICY, image, f"docker-archive:{archive}:{image}:latest")
    return archives


def _bootstrap(root):
    sources = _output("apt-get", "indextargets", "--format=$(CODENAME) $(REPO_URI)", "Label: Debian")
    release, mirror = next(line.split() for line in sources.splitlines() if "-" not in line.split()[0])
    _isolated("debootstrap", "--variant=minbase", release, root, mirror)
    container = _buildah("from", POLICY, "scratch").strip()
    _buildah("add", container, root, "/")
    _buildah("commit", POLICY, "--rm", container, "localhost/debian:minimal")


def _build(name, recipe, *options):
    _buildah(
        "bud", POLICY, "--isolation=chroot", "--layers", f"--tag={name}", f"--file={recipe}", *options, ROOT
    )


def _pip_options(folder):
    """Options that lend the build pip's settings and the files that they name. No layer keeps them."""
    pip = [sys.executable, "-m", "pip"]
    listed = re.findall(r"^(?:global|:env:)\.(\S+?)=(.*)", _output(*pip, "config", "list"), re.MULTILINE)
    # Reversed, since the environment's settings are listed first and must win.
    settings = {key: ast.literal_eval(value).split() for key, value in listed[::-1] if key in PIP_SETTINGS}
    lines = [f"{key} = {' '.join(words)}\n" for key, words in settings.items()]
    (folder / "pip.conf").write_text("".join(["[global]\n", *lines]))
    paths = [word.removeprefix("file://") for words in settings.values() for word in words]
    # torch's own index is out of reach wherever the registries are.
    (index,) = re.findall(r"Package\s+Index\s+\(default\s+(\S+)\)", _output(*pip, "install", "--help"))
    return [
        f"--build-arg=TORCH_INDEX={os.environ.get('TORCH_INDEX', index)}",
        f"--volume={folder}/pip.conf:/etc/pip.conf:ro",
        *(f"--volume={path}:{path}:ro" for path in paths if os.path.isabs(path) and os.path.exists(path)),
    ]


def _buildah(*arguments):
    store = [f"--root={debian.CACHE}/layers", f"--runroot={debian.CACHE}/run", "--storage-driver=overlay"]
    return _isolated("buildah", *store, *arguments)


def _isolated(*command):
    """Whatever the command mounts or starts ends with it."""
    return _output(*debian.confined(*command), env=debian.environment())


def _output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout
