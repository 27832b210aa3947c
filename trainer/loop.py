"""The training loop."""

from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.stop import Stopped
from trainer.step.runner import StepRunner


def train(steps: StepRunner, tasks: PeriodicTasks) -> Stopped | None:
    """Train to the end; or, on a signal or an error that leaves the state whole, return why not."""
    try:
        tasks.validate_at_start()
        while True:
            if tasks.due("report"):
                tasks.report()
            if tasks.due("valid"):
                tasks.validate()
            for name in tasks.hook_names:
                if tasks.due(f"hooks.{name}"):
                    tasks.run_hook(name)
            if tasks.finished and tasks.due("report"):  # validation has just ended the run
                tasks.report()
            if tasks.due("save"):
                tasks.save()
            if tasks.finished:
                return None
            steps.wait_until_ready()
            steps.step()
            tasks.after_step()
    except Stopped as stopped:
        return stopped
