"""The rules that a run's folder and its mirror share: what is pruned, and what has been gone back from."""

from trainer.storage import retention
from trainer.storage.catalogue import Saved
from trainer.storage.going_back import History, ancestors
from trainer.storage.manifest import step_name


def saved(step, back_to=None, **more):
    resume = back_to and {"step": back_to, "run": "a", "via": ""}
    manifest = {"step": step, "milestone": False, "lineage": {"run": "a", "resume": resume}}
    return Saved(step_name(step), manifest | {"options": {"checkpoint.keep": 2}} | more)


def steps(checkpoints):
    return [one.step for one in checkpoints]


def test_the_folder_and_the_mirror_prune_alike():
    run = [saved(1), saved(2), saved(3, milestone=True), *map(saved, range(4, 8)), saved(8, 4, best_step=2)]
    assert steps(retention.to_prune(run, keep=2, pinned=[5])) == [1, 6]
    assert steps(retention.to_prune_in_mirror(run, local=[saved(5)])) == [1, 6]


def test_going_back_abandons_later_steps_until_they_are_saved_again(tmp_path):
    History(tmp_path).add([saved(2), saved(4)])
    History(tmp_path).go_on_from(2)
    assert History(tmp_path).abandoned == {saved(4).id}
    History(tmp_path).add([saved(4)])
    assert not History(tmp_path).abandoned
    History(tmp_path).go_on_from(None)
    assert not History(tmp_path).seen


def test_a_folder_that_went_back_unaware_of_the_mirrors_work_has_forked(tmp_path):
    history, local = History(tmp_path), [saved(2), saved(3, back_to=2)]
    assert history.is_ahead(saved(6), local) and history.has_forked(saved(6), local)
    assert not history.has_forked(saved(6, back_to=2), local)
    history.add(local)  # so the other machine knew of this folder's work when it went back further
    assert not history.has_forked(saved(6, back_to=1), local)


def test_a_step_that_the_mirror_has_in_another_form_is_no_ancestor():
    mirrored = [saved(2), saved(4, best_step=4), saved(6)]
    assert ancestors(saved(6), mirrored, [saved(1), saved(2), saved(4), saved(5, back_to=2), saved(7)]) == {
        1,
        2,
    }
