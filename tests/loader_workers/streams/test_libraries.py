"""WebDataset's and Hugging Face's streams survive a death and resume."""

import json

import pytest

from loader_workers import DataLoader
from tests.loader_workers.data_loader.differential import MARKS, seeded
from tests.loader_workers.streams.streams import Deaths, epochs, rest, resumed, state_after, under_torch

pytestmark = [pytest.mark.filterwarnings("error:DataLoader. "), *MARKS]
WORKERS = pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
SHARDS, ROWS = 4, 100


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    webdataset, folder = pytest.importorskip("webdataset"), tmp_path_factory.mktemp("tars")
    for shard in range(SHARDS):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for row in range(shard * 20, shard * 20 + 20):
                tar.write({"__key__": str(row), "cls": row})

    def stream(seed, deaths):
        urls = sorted(map(str, folder.iterdir()))
        source = webdataset.WebDataset(urls, shardshuffle=SHARDS, detshuffle=seed is not None, seed=seed)
        return source.shuffle(10, seed=seed).decode().map(lambda row: deaths() or row)

    return stream


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    datasets, folder = pytest.importorskip("datasets"), tmp_path_factory.mktemp("lines")
    files = [folder / f"{shard}.jsonl" for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        file.write_text("".join(json.dumps({"row": shard * ROWS + row}) + "\n" for row in range(ROWS)))

    def read(files):
        for file in files:
            yield from map(json.loads, file.read_text().splitlines())

    def stream(shuffles, deaths):
        source = datasets.IterableDataset.from_generator(read, gen_kwargs={"files": files})
        source = source.shuffle(seed=0, buffer_size=20, max_buffer_input_shards=1) if shuffles else source
        return source.map(lambda row: deaths() or row)

    return stream


def check(stream, workers, persistent, death, taken):
    """The death and the saved position are in the second of three epochs."""

    def make(kind=DataLoader, deaths=lambda: None):
        return kind(stream(deaths), 8, num_workers=workers, persistent_workers=persistent, generator=seeded())

    expected, deaths = under_torch(make, [None] * 3), Deaths(death)
    if workers:
        assert epochs(make(deaths=deaths), [None] * 3) == expected and deaths.all_happened()
    assert resumed(make(), state_after(make(), taken, [None]), [None] * 2) == rest(expected[1:], taken)


@WORKERS
def test_a_seeded_webdataset(tars, workers, persistent):
    check(lambda deaths: tars(0, deaths), workers, persistent, death=40 + 35, taken=5)


def test_an_unseeded_webdataset_is_refused(tars):
    with pytest.raises(RuntimeError, match="detshuffle=True"):
        list(DataLoader(tars(None, Deaths(60)), 8, num_workers=1))


@pytest.mark.parametrize(
    ("workers", "persistent", "shuffles"),
    [(0, False, False), (0, False, True), (2, False, True), (2, True, False)],
)
def test_a_hugging_face_stream(lines, workers, persistent, shuffles):
    check(lambda deaths: lines(shuffles, deaths), workers, persistent, death=200 + 150, taken=40)


def test_a_hugging_face_stream_with_no_shuffle_buffer_is_not_read_from_its_start(lines):
    reads = Deaths(0)
    first, second = (DataLoader(lines(False, reads), 8, num_workers=1) for _ in range(2))
    state = state_after(first, 48)
    reads.calls.value = 0
    assert len(resumed(second, state)[0][1]) == 2 and reads.calls.value < SHARDS * ROWS
