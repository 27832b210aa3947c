"""The `worker_init_fn`s that Lightning and transformers put into a loader."""

from typing import Any

SEEDERS = {
    ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
    ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
    ("transformers.trainer_utils", "seed_worker"),
}


def is_frameworks_seeder(worker_init_fn: Any) -> bool:
    """Whether a framework has added the function, only to give each rank's workers seeds of their own.

    Seeding each batch by its rank does that too. Such seeds also resume with no state of the rank's own
    workers, which neither framework saves.
    """
    function = getattr(worker_init_fn, "func", worker_init_fn)
    return (getattr(function, "__module__", ""), getattr(function, "__name__", "")) in SEEDERS
