"""`hosts=`: the batches of local workers, from real loader hosts."""

import pytest
import torch

from loader_workers import DataLoader, StokerError, use_in_accelerate
from loader_workers.protocol.keys import make_keys
from tests.harness import loader_host
from tests.loader_workers.data_loader.noisy import Noisy, rows, seeded


class ByAnyKey(Noisy):
    def __getitem__(self, key):
        if key == 13:
            raise IndexError("unlucky")
        return super().__getitem__(key if isinstance(key, int) else len(key))


class Edited(ByAnyKey):
    def __getitem__(self, key):
        return super().__getitem__(key) + 1


def mixup(examples):
    batch = torch.stack(examples)
    return batch.lerp(batch.flip(0), torch.rand(()).item())


def dataset():
    return ByAnyKey()


def loader_with_mixup():
    return DataLoader(Noisy(), collate_fn=mixup)


@pytest.fixture(scope="module")
def host():
    return loader_host(f"{__name__}:dataset", workers=2).address


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": range(12), "batch_size": 5},
        {"sampler": range(12), "batch_size": 5, "num_workers": 2, "persistent_workers": True},
        {"sampler": [3, -1, "abc", (1, 2)], "batch_size": 2},
        {"sampler": [3, "abc"], "batch_size": None},
    ],
)
def test_hosts_give_the_batches_of_local_workers(host, options):
    here, there = (
        DataLoader(dataset(), generator=seeded(), hosts=hosts, **options) for hosts in (None, [host])
    )
    assert rows(there) + rows(there) == rows(here) + rows(here)


@pytest.mark.parametrize("keys", [[1, 13, 2], ["a", 13, "ab"]])
def test_an_examples_exception_has_its_own_type(host, keys):
    iterator = iter(DataLoader(dataset(), batch_sampler=[keys[:1], keys[:2], keys[2:]], hosts=host))
    next(iterator)
    with pytest.raises(IndexError, match="unlucky"):
        next(iterator)
    assert next(iterator)[0, 0] == 2


def test_a_host_with_other_data_or_another_collate_is_refused(host):
    for loader, message in [
        (DataLoader(Noisy(41), hosts=host), "length is 40"),
        (DataLoader(Edited(), hosts=host), "its batch 0 of train differs"),
        (DataLoader(dataset(), collate_fn=mixup, hosts=host), "collate is 'the default' on the loader"),
    ]:
        with pytest.raises(StokerError, match=message):
            list(loader)
    assert len(list(DataLoader(Edited(), sampler=range(3), hosts=host, check_batches=False))) == 3


def test_a_host_dies_and_the_epoch_resumes_with_the_same_batches():
    def loader(**options):
        return DataLoader(Noisy(), 2, shuffle=True, collate_fn=mixup, generator=seeded(), **options)

    expected = rows(loader())
    hosts = [loader_host(f"{__name__}:loader_with_mixup") for _ in range(2)]
    remote = loader(hosts=[one.address for one in hosts], num_workers=1, prefetch_factor=3)
    iterator = iter(remote)
    first = [next(iterator).tolist() for _ in range(5)]
    state = remote.state_dict()
    hosts[0].kill()
    assert first + rows(iterator) == expected
    remote.load_state_dict(state)
    assert rows(remote) == expected[5:]


def images():
    return torch.utils.data.TensorDataset(torch.zeros(80, 3, 128, 128), torch.arange(80))


@pytest.mark.parametrize("remote", [False, True])
def test_labels_that_are_kept_do_not_keep_their_images(remote):
    where = {"hosts": loader_host(f"{__name__}:images").address} if remote else {"num_workers": 2}
    labels, beside_images = [], []
    for x, y in DataLoader(images(), 2, **where):
        labels.append(y)
        beside_images.append(y.data_ptr() == x.data_ptr() + x.nbytes)
    assert torch.cat(labels).tolist() == list(range(80)) and not any(beside_images)


def test_a_host_with_keys_serves_a_loader_that_has_them(tmp_path):
    make_keys(tmp_path / "keys")
    address = loader_host(f"{__name__}:dataset", "--keys", tmp_path / "keys").address
    assert len(list(DataLoader(dataset(), sampler=range(3), hosts=address, keys=tmp_path / "keys"))) == 3
    with pytest.raises(ValueError, match="keys= is for loader hosts"):
        DataLoader(dataset(), keys=tmp_path / "keys")


def test_accelerate_says_what_it_would_drop(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate.data_loader, "DataLoader", torch.utils.data.DataLoader)
    use_in_accelerate(hang_seconds=99)
    accelerator = accelerate.Accelerator(cpu=True)
    assert accelerator.prepare(DataLoader(dataset(), hang_seconds=99)).hang_seconds == 99
    with pytest.warns(UserWarning, match="drops this DataLoader's check_batches="):
        accelerator.prepare(DataLoader(dataset(), check_batches=False))
    replaced, loaded = DataLoader(dataset()), DataLoader(dataset())
    loaded.load_state_dict(replaced.state_dict())
    accelerator.prepare(replaced)
    for call in replaced.state_dict, lambda: accelerator.prepare(loaded):
        with pytest.raises(StokerError, match="state of the loader that prepare returns"):
            call()
    with pytest.raises(StokerError, match="would drop hosts="):
        accelerator.prepare(DataLoader(dataset(), hosts="tcp://127.0.0.1:1"))


def test_a_timeout_covers_the_wait_for_a_host():
    gone = loader_host(f"{__name__}:dataset")
    gone.kill()
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        list(DataLoader(dataset(), hosts=gone.address, timeout=0.3))


@pytest.mark.parametrize(("hosts", "message"), [([], "empty list"), ("127.0.0.1:5555", "tcp://HOST:PORT")])
def test_a_bad_address_is_refused_at_once(hosts, message):
    with pytest.raises(StokerError, match=message):
        DataLoader(dataset(), hosts=hosts)


def test_what_hosts_cannot_do_is_said(host):
    with pytest.raises(StokerError, match="worker_init_fn does not run"):
        DataLoader(dataset(), hosts=host, worker_init_fn=torch.manual_seed)
    with pytest.raises(StokerError, match="needs a data set with __len__"):
        DataLoader(torch.utils.data.ChainDataset([]), hosts=host)
