"""Runs launch/slurm.sbatch on a real Slurm whose nodes are network namespaces. Too slow for CI.

apt-get install slurmctld slurmd slurm-client munge; pytest tests/cluster/check_slurm.py
"""

import json
import os
import re
import shutil
import subprocess

import psutil
import pytest

from tests.cluster.programs import ROOT, eventually, path_with_python, program
from tests.network import Network

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillOnBadExit=1
NodeName=gpu[1-2],cpu[1-3] CPUs=2
PartitionName=gpu Nodes=gpu[1-2]
PartitionName=cpu Nodes=cpu[1-3]
PartitionName=urgent Nodes=gpu[1-2] PriorityTier=9 Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """A function that runs one of Slurm's commands on the head node. Its `task` finds a node's task."""
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(folder=tmp_path))
    environment = {**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path_with_python()}
    environment |= {"STOKER_KEYS": str(tmp_path / "keys"), "STOKER_RANKS": "1", "PYTHONPATH": str(ROOT)}
    with Network() as network:
        head = network.add("head")
        nodes = {name: network.add(name) for name in ("gpu1", "gpu2", "cpu1", "cpu2", "cpu3")}
        head.run(program("mungekey"), "--keyfile", tmp_path / "munge.key")
        files = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed")]
        head.start(program("munged"), "--foreground", "--force", f"--socket={tmp_path}/munge.socket", *files)
        eventually((tmp_path / "munge.socket").exists)
        head.start(program("slurmctld"), "-D", env=environment)
        for node in nodes.values():
            node.start(program("slurmd"), "-D", env=environment)

        def run(*argv):
            command = head.command(*argv, cwd=tmp_path)
            return subprocess.check_output(command, env=environment, text=True).strip()

        def task(node):
            processes = map(psutil.Process, nodes[node].pids())
            return next(one for one in processes if one.parent().name() == "slurmstepd")

        run.task = task
        eventually(lambda: run("sinfo", "--noheader", "--format=%t") == "idle")
        yield run


def submit(slurm, folder, steps, checkpoint_every, time="24:00:00", **more):
    """The job's id, and a function that reads the run's status."""
    script = (ROOT / "launch/slurm.sbatch").read_text().replace("24:00:00", time)
    (folder / "job.sbatch").write_text(script.replace(" --gpus-per-node=8", "").replace("task=32", "task=2"))
    config, path = folder / "run.yaml", folder / "run/status.json"
    config.write_text(
        json.dumps(
            {"steps": steps, "report": {"every": 5}, "checkpoint": {"every": checkpoint_every}, **more}
        )
    )
    options = ["tests.cluster.bottleneck_job:job", "--config", config, "--job.step_seconds", 0.05]
    job = slurm("sbatch", "--parsable", "job.sbatch", path.parent, *options)
    return job, lambda: json.loads(path.read_text()) if path.exists() else {}


def has_ended(slurm, job):
    """Slurm holds a requeued job back for two minutes, so this also lets it start at once."""
    if slurm("squeue", "--noheader", "--format=%t").split() == ["PD", "PD"]:
        for part in (0, 1):
            slurm("scontrol", "update", f"JobId={job}+{part}", "StartTime=now")
    return not slurm("squeue", "--noheader")


@pytest.mark.timeout(600)
def test_a_job_saves_and_requeues_on_the_signal_on_preemption_and_when_a_node_fails(slurm, tmp_path):
    job, status = submit(slurm, tmp_path, steps=600, checkpoint_every=1000)

    def waiting():
        return slurm("squeue", "--noheader", "--name=stoker", "--format=%t").split() == ["PD", "PD"]

    saved = 0
    for interrupt in (
        ["scancel", "--batch", "--signal=USR1", f"{job}+0"],
        ["sbatch", "-N2", "--wrap=true"],
        ["scontrol", "update", "NodeName=cpu2", "State=DOWN", "Reason=test"],
    ):
        eventually(lambda: status().get("state") == "running" and status()["step"] > saved)  # noqa: B023
        slurm(*interrupt)
        eventually(waiting)
        assert status()["state"] == "stopped"
        assert status()["checkpoint_step"] == status()["step"] > saved
        saved = status()["step"]
        for part in (0, 1):  # Slurm holds a requeued job back for two minutes
            slurm("scontrol", "update", f"JobId={job}+{part}", "StartTime=now")

    eventually(lambda: not slurm("squeue", "--noheader"))
    assert (status()["state"], status()["step"]) == ("finished", 600)
    assert re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1] == "COMPLETED"


@pytest.mark.timeout(600)
def test_a_job_stops_before_its_time_limit_and_requeues_until_it_has_finished(slurm, tmp_path):
    job, status = submit(slurm, tmp_path, steps=700, checkpoint_every=1000, time="2:00")
    eventually(lambda: has_ended(slurm, job))
    assert (status()["state"], status()["step"]) == ("finished", 700)
    assert "stopped by --time_limit" in (tmp_path / "run/train.log").read_text()
    assert re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1] == "COMPLETED"


@pytest.mark.timeout(600)
def test_a_job_whose_mirror_is_dead_at_its_time_limit_requeues_and_completes_it(slurm, tmp_path):
    mirror = tmp_path / "store/mirror"
    job, status = submit(slurm, tmp_path, steps=700, checkpoint_every=1000, time="2:00", mirror=str(mirror))
    eventually(lambda: status().get("step"))
    shutil.rmtree(mirror.parent)
    mirror.parent.symlink_to(mirror.parent)  # every path through it is an error
    eventually(lambda: slurm("squeue", "--noheader", "--format=%t").split() == ["PD", "PD"])
    assert (status()["state"], status()["stopped_by"]) == ("unmirrored", "--time_limit")
    assert (tmp_path / "run/train.log").read_text().count("NOT IN THE MIRROR") == 1

    mirror.parent.unlink()
    eventually(lambda: has_ended(slurm, job))
    assert status()["state"] == "finished" and status()["mirror"]["step"] == 700
    assert re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1] == "COMPLETED"


@pytest.mark.timeout(600)
def test_a_job_outlives_a_loader_host_and_a_rank_without_a_requeue(slurm, tmp_path):
    job, status = submit(slurm, tmp_path, steps=600, checkpoint_every=20)
    eventually(lambda: status().get("checkpoint_step"))
    slurm.task("cpu2").kill()
    step = status()["step"]
    eventually(lambda: status()["step"] > step + 50)

    (parent,) = slurm.task("gpu2").children()
    parent.kill()  # so that torchrun has to restart the ranks

    eventually(lambda: not slurm("squeue", "--noheader"))
    assert (status()["state"], status()["step"]) == ("finished", 600)
    assert re.search(r"Restarts=(\d+)", slurm("scontrol", "show", "job", job))[1] == "0"
