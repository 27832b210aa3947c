"""Runs the Compose files under a real Docker engine, through faults. Too slow for CI.

make cluster-check
"""

import contextlib
import json
import re
import shutil
import uuid

import pytest

from tests.cluster.engine import machine_engine, machine_engine_pulls, own_engine
from tests.cluster.programs import ROOT, eventually
from tests.cluster.stack import Stack
from tests.harness import same_weights

pytestmark = pytest.mark.timeout(3600)  # the first test may have to build the images

STEPS = 1000
JOB = "bottleneck_job:job --job.step_seconds 0.25 --job.build_seconds 0.1 --job.hurry /job/hurry"
# At this rate the model never converges, so one wrong step shows in its last weights. With no periodic
# checkpoint, a run can only go on from what it kept or saved when the fault came.
OPTIONS = f"--steps {STEPS} --optim.lr 0.0001 --report.every 10 --checkpoint.every {STEPS}"
KILL_A_RANK = 'kill -KILL "$(grep -lx stoker-rank /proc/[0-9]*/comm | head -n 1 | cut -d / -f 3)"'


@pytest.fixture(scope="module")
def engine():
    start = machine_engine if machine_engine_pulls() else own_engine
    with start(f"stoker-check-{uuid.uuid4().hex[:8]}") as engine:
        engine.run("docker", "version", "--format=Docker Engine {{.Server.Version}}")
        yield engine


@contextlib.contextmanager
def checked_run(engine, folder, *overrides):
    """A stack that trains slowly. After the block it hurries on, and must end as an undisturbed run does."""
    code = folder / "job"
    code.mkdir()
    code.chmod(0o755)  # for the containers' user
    shutil.copy(ROOT / "tests/cluster/bottleneck_job.py", code)
    variables = {"STOKER_CODE": str(code), "STOKER_JOB": JOB, "STOKER_OPTIONS": OPTIONS}

    with Stack(engine, *overrides, **variables) as stack:
        stack.up()
        goes_on(stack)
        yield stack
        (code / "hurry").touch()
        disturbed = finish(stack, folder / "disturbed")
    with Stack(engine, *overrides, **variables) as stack:
        stack.up()
        undisturbed = finish(stack, folder / "undisturbed")

    assert same_weights(disturbed, undisturbed)
    assert losses(disturbed) == losses(undisturbed)


def losses(run):
    """Each step with its loss. The lines themselves differ, since a stop ends one early."""
    lines = map(json.loads, (run / "losses.jsonl").read_text().splitlines())
    return [pair for line in lines for pair in zip(line["steps"], line["losses"], strict=True)]


def finish(stack, folder):
    """Wait for the run's end, and copy the run out."""
    eventually(lambda: {one["State"] for one in stack.containers(*stack.trainers)} == {"exited"}, seconds=900)
    assert {one["ExitCode"] for one in stack.containers(*stack.trainers)} == {0}
    assert stack.status()["state"] == "finished"
    return stack.copy_run(folder)


def goes_on(stack):
    """Wait until Prometheus sees every rank take new steps. Returns the run's status."""
    ranks = 2 * len(stack.trainers)
    eventually(lambda: {one["Health"] for one in stack.containers()} - {""} == {"healthy"})
    reached = max(stack.values("max_over_time(trainer_steps_total[1h])"), default=0)
    eventually(lambda: len(stack.values(f"max by (rank) (trainer_steps_total) > {reached + 20}")) == ranks)
    status = stack.status()
    assert status["state"] == "running"
    return status


def resumed_step(stack, before):
    """Wait for a run that had the status `before` to restart once and lose nothing. Returns where it did."""
    eventually(lambda: stack.status()["restarts"] > before["restarts"])
    after = goes_on(stack)
    assert (after["restarts"], after["lost_steps"]) == (before["restarts"] + 1, 0)
    return max(map(int, re.findall(r"^resuming at step (\d+)", stack.log(), re.MULTILINE)))


def add_a_loader(stack):
    stack.compose("up", "--detach", "--no-recreate", "--scale", "loader=2", "loader")
    eventually(lambda: len(stack.values("sum by (instance) (loader_batches_total) > 10")) == 2)


def kill_a_rank(stack, service):
    before = stack.status()
    stack.compose("exec", "--no-tty", service, "sh", "-c", KILL_A_RANK)
    eventually(lambda: re.search(r"^recovered.*no step was lost", stack.log(), re.MULTILINE))
    after = goes_on(stack)
    assert (after["recoveries"], after["lost_steps"]) == (before["recoveries"] + 1, 0)
    assert after["restarts"] == before["restarts"] + 1  # the recovery itself, so none by torchrun
    assert stack.values("max(trainer_recoveries_total)") == [after["recoveries"]]
    assert stack.values("max(trainer_lost_steps_total)") == [0]


def kill_the_second_node(stack):
    before = stack.status()
    stack.compose("kill", "trainer-2")
    eventually(lambda: stack.status()["state"] == "failed")  # the survivors have given up waiting
    stack.compose("start", "trainer-2")
    assert resumed_step(stack, before) >= before["step"]


def stop_and_resume(stack, folder):
    before = stack.status()
    stack.compose("stop")
    assert {one["ExitCode"] for one in stack.containers("loader", "prometheus")} == {0}
    stopped = stack.status()
    assert stopped["state"] == "stopped"
    assert (stack.copy_run(folder) / f"checkpoints/step-{stopped['step']:08}").is_dir()
    stack.up()
    assert resumed_step(stack, before) == stopped["step"]


def test_the_default_job_trains(engine, tmp_path):
    # With the usual share held out, validating would take far longer than the steps.
    with Stack(engine, STOKER_JOB="lm --job.held_out 0.0005", STOKER_OPTIONS="--steps 3") as stack:
        stack.up()
        assert json.loads((finish(stack, tmp_path / "run") / "status.json").read_text())["step"] == 3


def test_one_node_keeps_its_weights_through_a_new_loader_a_lost_rank_and_a_stop(engine, tmp_path):
    with checked_run(engine, tmp_path) as stack:
        add_a_loader(stack)
        kill_a_rank(stack, "trainer")
        stop_and_resume(stack, tmp_path / "stopped")


def test_two_nodes_keep_their_weights_through_a_lost_rank_a_lost_node_and_a_stop(engine, tmp_path):
    with checked_run(engine, tmp_path, "compose.nodes.yaml") as stack:
        kill_a_rank(stack, "trainer-2")
        kill_the_second_node(stack)
        stop_and_resume(stack, tmp_path / "stopped")
