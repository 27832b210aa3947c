"""When `slurm.sbatch` requeues its job. Shell functions stand in for Slurm."""

import subprocess

import pytest

from tests.cluster.programs import ROOT, path_with_python

SLURM = """
stoker() { :; }
scancel() { :; }
scontrol() { if [[ $1 == requeue ]]; then echo requeued; fi; }
squeue() { if [[ $* == *%e* ]]; then echo $((EPOCHSECONDS + LEFT)); fi; }
save() { mkdir "run/checkpoints/step-0000000$1"; }
stop() { echo '{"stopped_by": "--time_limit", "updated": 1}' > run/status.json; }
srun() { if [[ $1 == --het-group=0 ]]; then eval "$RANKS"; fi; }
source "$0" run
"""
VARIABLES = ["JOB_ID", "JOB_NODELIST_HET_GROUP_1", "JOB_NUM_NODES_HET_GROUP_0"]
VARIABLES += ["CPUS_PER_TASK_HET_GROUP_0", "CPUS_PER_TASK_HET_GROUP_1"]


@pytest.mark.parametrize(
    ("ranks", "seconds_left", "requeues"),
    [
        ("save 5; stop", 9000, True),
        ("save 5; exit 1", 100, True),  # a rank died, and its restart had no time for a step
        ("save 5; kill -USR1 $$; exit 1", 9000, True),
        ("stop; exit 1", 9000, False),
        ("exit 1", 100, False),
        ("kill -USR1 $$; exit 1", 9000, False),  # still starting when Slurm's signal came
        ("save 5; kill -TERM $$; exit 1", 100, False),  # cancelled
        ("save 5; exit 1", 9000, False),
    ],
)
def test_only_a_job_that_ran_out_of_time_with_a_new_step_is_requeued(tmp_path, ranks, seconds_left, requeues):
    (tmp_path / "run/checkpoints/step-00000002").mkdir(parents=True)
    environment = {f"SLURM_{name}": "1" for name in VARIABLES} | {"SLURMD_NODENAME": "a"}
    environment |= {
        "PATH": path_with_python(),
        "HOME": str(tmp_path),
        "RANKS": ranks,
        "LEFT": str(seconds_left),
    }
    command = ["bash", "-c", SLURM, ROOT / "launch/slurm.sbatch"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ("requeued" in done.stdout) == requeues and (requeues or done.returncode), done.stderr
