"""Debian's container programs, unpacked into `.tools/engine` instead of installed, so no service starts."""

import os
import shutil
import subprocess

from tests.cluster.programs import ROOT

CACHE = (ROOT / ".tools/engine").resolve()
UNPACKED = CACHE / "programs"
PACKAGES = ["buildah", "containerd", "debootstrap", "docker.io", "iptables", "runc", "tini"]


def unpack():
    """Fetch the packages, with each dependency that this machine lacks. Does nothing the second time."""
    if UNPACKED.exists():
        return
    downloads = CACHE / "downloads"
    shutil.rmtree(downloads, ignore_errors=True)
    (downloads / "partial").mkdir(parents=True)
    options = [
        "--download-only",
        "--reinstall",
        "--no-install-recommends",
        f"-oDir::Cache::archives={downloads}",
    ]
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qq", *options, *PACKAGES], check=True)
    for package in downloads.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, downloads / "root"], check=True)
    (downloads / "root/usr/sbin/iptables").symlink_to("xtables-nft-multi")  # installing would make this link
    (downloads / "root").rename(UNPACKED)
    shutil.rmtree(downloads)


def environment():
    """This process's variables, changed so that the unpacked programs are found and find their files."""
    (extensions,) = UNPACKED.glob("usr/lib/*/xtables")
    return {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")} | {
        "PATH": f"{UNPACKED}/usr/bin:{UNPACKED}/usr/sbin:{os.environ['PATH']}:/usr/sbin",
        "XTABLES_LIBDIR": str(extensions),
        "DEBOOTSTRAP_DIR": str(UNPACKED / "usr/share/debootstrap"),
    }


def confined(*command):
    """`command`, wrapped so that whatever it mounts or starts ends with it, and it ends with this process."""
    (libraries,) = UNPACKED.glob("usr/lib/*-linux-*")
    # LD_LIBRARY_PATH would not do: buildah starts itself again with an empty environment.
    script = """
        ldconfig -X -C "$1" "$2"
        mount --bind "$1" /etc/ld.so.cache
        shift 2
        exec tini -- "$@"
    """
    namespaces = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--kill-child", "--mount-proc"]
    return [*namespaces, "sh", "-ec", script, "sh", CACHE / "ld.so.cache", libraries, *command]
