import gzip
import io
import zipfile

import numpy as np
import pytest

from loader_workers import StokerError
from loader_workers.data import arrays, fashion
from loader_workers.data.arrays import fingerprint, read_npz

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mes données.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4")])
def test_every_form_gives_the_same_array(path, save, form):
    save(path, x=form, unread=np.array([{}]))
    read = read_npz(path, "x", optional=["absent"])
    assert list(read) == ["x"]
    assert read["x"].tobytes(order="A") == VALUES.tobytes()
    assert fingerprint(read["x"]) == fingerprint(VALUES)


def test_the_fingerprint_covers_values_shape_and_type():
    changed = VALUES.copy()
    changed[1, 2] += 1
    forms = VALUES, changed, VALUES.reshape(3, 2), VALUES.view(np.int32)
    assert len({fingerprint(form) for form in forms}) == 4


def test_a_later_change_to_the_file_does_not_reach_the_arrays(path):
    np.savez(path, x=VALUES)
    read = read_npz(path, "x")
    np.savez(path, x=VALUES + 1)
    assert read["x"].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arr_0": VALUES}, r" has no array named 'x', only \['arr_0'\]"),
        ({"x": np.array([[1], [1, 2]], dtype=object)}, ": the array 'x' holds Python objects"),
        ({"x": np.array([[0, 1], [np.nan, 2]])}, r": x\[1, 0\] is nan"),
        ({"x": np.array([1j, np.inf])}, r": x\[1\] is \(inf"),
    ],
)
def test_a_bad_array_is_named(path, content, message):
    np.savez(path, **content)
    with pytest.raises(StokerError, match=f"données.npz{message}"):
        read_npz(path, "x")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-30], " is not a whole .npz file"),
        (lambda whole: b"", " is not a whole .npz file"),
        (lambda whole: whole[whole.index(b"\x93NUMPY") :][:152], " is not a whole .npz file"),
        (lambda whole: whole.replace(VALUES.tobytes(), bytes(24)), ": the array 'x' is damaged"),
    ],
    ids=["truncated", "empty", "an .npy file", "changed bytes"],
)
def test_a_damaged_file_is_named(path, damage, message):
    np.savez(path, x=VALUES)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StokerError, match=f"données.npz{message}"):
        read_npz(path, "x")


def test_a_missing_file_is_named(path):
    with pytest.raises(StokerError, match=r"données\.npz: No such file"):
        read_npz(path, "x")


def test_too_large_a_file_is_refused_before_it_is_unpacked(path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_UNPACKED_BYTES", 100_000)
    np.savez_compressed(path, x=np.zeros(100_000, np.uint8))
    with pytest.raises(StokerError, match="unpacks to 100,128 bytes, and the limit is 100,000"):
        read_npz(path, "x")


def test_a_header_that_claims_petabytes_is_refused(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(StokerError, match="the array 'x' is damaged"):
        read_npz(path, "x")


@pytest.mark.skipif(not fashion.FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_has_a_thousand_test_images_of_each_class():
    images, labels = fashion.fashion_mnist("test")
    assert images.shape == (10_000, 28, 28)
    assert np.bincount(labels).tolist() == [1000] * 10
    trousers = images[labels == fashion.CLASSES.index("trouser")].mean(0)
    assert trousers[:, :6].mean() < 5 < 100 < trousers[:, 11].mean()


def test_fashion_mnist_is_none_without_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr(fashion, "FOLDER", tmp_path)
    assert fashion.fashion_mnist("train") is None


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "labels.*No such file"),
        (gzip.compress(b"\0\0\x08\x01\0\0\0\x01\x07")[:-9], "labels.*ended before"),
        (gzip.compress(b"\0\0\x08\x01\0\0\0\x02\x07\x07"), "images.* for 2 labels"),
    ],
    ids=["missing", "truncated", "of other images"],
)
def test_a_damaged_fashion_mnist_is_not_taken_for_an_absent_one(tmp_path, monkeypatch, labels, message):
    monkeypatch.setattr(fashion, "FOLDER", tmp_path)
    images = np.array([0x803, 1, 28, 28], ">u4").tobytes() + bytes(28 * 28)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    if labels:
        (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(labels)
    with pytest.raises(StokerError, match=f"{message}.*reinstall"):
        fashion.fashion_mnist("train")
