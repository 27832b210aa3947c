import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from loader_workers import StokerError
from loader_workers.data import images
from loader_workers.data.images import ImageFiles, class_folders, read_image

RED, GREY, WHITE = (200, 30, 60), (100, 100, 100), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def palette():
    image = plain("P", 0)
    image.putpalette(RED)
    return image


FORMS = {
    "a.JPG": (plain("RGB", RED), {}, RED),
    "progressive.jpeg": (plain("RGB", RED), {"progressive": True}, RED),
    "really a png.jpg": (plain("RGB", RED), {"format": "PNG"}, RED),
    "phone.jpg": (
        plain("RGB", RED),
        {"format": "MPO", "save_all": True, "append_images": [plain("RGB", 0)]},
        RED,
    ),
    "grey.jpg": (plain("L", 100), {}, GREY),
    "cmyk.jpg": (plain("CMYK", (55, 225, 195, 0)), {}, RED),
    "opaque.png": (plain("RGBA", (*RED, 255)), {}, RED),
    "clear.png": (plain("RGBA", (0, 0, 0, 0)), {}, WHITE),
    "half clear.png": (plain("LA", (0, 155)), {}, GREY),
    "palette.gif": (palette(), {}, RED),
    "clear palette.png": (palette(), {"transparency": 0}, WHITE),
    "16 bits.png": (plain("I;16", 100 * 257), {}, GREY),
    "16 bits.pgm": (plain("I", 100 * 257), {}, GREY),
    "16 bits.tif": (plain("I;16", 100 * 257), {}, GREY),
    "16 bits, big-endian.tif": (plain("I;16B", 100 * 257), {}, GREY),
    "16 bits, clear.png": (plain("I;16", 100 * 257), {"transparency": 100 * 257}, WHITE),
    "lab.tif": (plain("LAB", (108, 128, 128)), {}, GREY),
    "1 bit.tif": (plain("1", 1), {}, WHITE),
    "a.bmp": (plain("RGB", RED), {}, RED),
    "é.webp": (plain("RGB", RED), {"lossless": True}, RED),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_colour_that_a_viewer_shows(tmp_path, name):
    image, options, colour = FORMS[name]
    image.save(tmp_path / name, **options)
    pixels = np.array(read_image(tmp_path / name)).astype(int)
    assert pixels.shape == (8, 16, 3)
    assert np.abs(pixels - colour).max() <= 2
    grey = np.array(read_image(tmp_path / name, "L"))
    assert np.abs(grey - np.dot(colour, (0.299, 0.587, 0.114))).max() <= 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, suffix, orientation, turns):
    upright = np.zeros((16, 32), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(tmp_path / f"a{suffix}", exif=exif)
    assert np.array_equal(np.array(read_image(tmp_path / f"a{suffix}", "L")) > 127, upright > 127)


def test_a_large_jpeg_is_decoded_no_smaller_than_asked(tmp_path):
    Image.new("RGB", (800, 400), RED).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", at_least=90).size == (200, 100)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".gif", ".webp"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.95])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(StokerError, match=f"cut{suffix}(: cannot be decoded| is not an image)"):
        read_image(path)


def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    path = tmp_path / "huge.png"
    plain("L", 0).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(StokerError, match=r"huge\.png has more than the limit of 178,956,970 pixels"):
        read_image(path)


def test_floating_point_pixels_are_refused_and_not_clipped(tmp_path):
    plain("F", 0.5).save(tmp_path / "a.tif")
    with pytest.raises(StokerError, match=r"a\.tif has pixels with no fixed white"):
        read_image(tmp_path / "a.tif")


def tiff(path, pixels, bits, photometric=1, sample_format=1):
    """A grey image of 2 x 1 pixels, in forms that Pillow cannot write."""
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 110, 278: 1, 279: len(pixels)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels)
    return path


@pytest.mark.parametrize(
    ("pixels", "bits", "photometric"),
    [(bytes.fromhex("640fff"), 12, 1), (struct.pack("<2H", 155 * 257, 0), 16, 0)],
    ids=["12 bits", "white is zero"],
)
def test_a_tiff_is_scaled_to_the_white_of_its_header(tmp_path, pixels, bits, photometric):
    image = read_image(tiff(tmp_path / "a.tif", pixels, bits, photometric), "L")
    assert np.array(image).tolist() == [[100, 255]]


@pytest.mark.parametrize(
    ("dtype", "cause"), [("<i4", "32-bit"), ("<u4", "32-bit"), ("<i2", "signed"), ("i1", "signed")]
)
def test_integers_with_no_fixed_white_are_refused_and_not_read_as_black(tmp_path, dtype, cause):
    pixels = np.array([0, 100], dtype)
    path = tiff(tmp_path / "a.tif", pixels.tobytes(), 8 * pixels.itemsize, 1, 1 + (pixels.dtype.kind == "i"))
    with pytest.raises(StokerError, match=rf"a\.tif has pixels with no fixed white level \({cause} integers"):
        read_image(path)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        plain("RGB", RED).save(folder / name, format="BMP")
    return folder


def index(folder):
    return ImageFiles(path for paths in class_folders(folder).values() for path in paths)


def test_class_folders_hold_their_images_and_no_strays(tmp_path):
    make(tmp_path, "NA/b.JPG", "NA/a.jpeg", "007/more/c.png", "cafe\u0301/d.jpg")
    make(tmp_path, ".DS_Store", "cover.jpg", "NA/.DS_Store", "NA/._b.JPG", "NA/Thumbs.db", "NA/notes.txt")
    make(tmp_path, "__MACOSX/NA/e.jpg", ".ipynb_checkpoints/f.jpg", "NA/@eaDir/g.jpg")
    make(tmp_path, "$Recycle.Bin/S-1/h.jpg", "#recycle/NA/i.jpg", "NA/@__thumb/j.jpg")
    found = [(name, [Path(path).name for path in paths]) for name, paths in class_folders(tmp_path).items()]
    assert found == [("007", ["c.png"]), ("NA", ["a.jpeg", "b.JPG"]), ("café", ["d.jpg"])]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "photos: No such file"),
        (["a.jpg"], "photos has no class folders"),
        (["cats/a.jpg", "dogs/notes.txt"], "the class folder .*dogs holds no image"),
        (["cats/a.jpg", "cats/b.HEIC"], r"b\.HEIC is in a format that cannot be read"),
        (["cats/a.jpg", "cats/b.jxl"], r"b\.jxl is in a format that cannot be read"),
        (["cats/a.jpg", "cats/more.tar.gz"], r"more\.tar\.gz is an archive"),
        (["cats/a.jpg", "cats/b.CR2"], r"b\.CR2 is in a format that cannot be read"),
    ],
)
def test_a_bad_folder_is_refused_by_name(tmp_path, names, message):
    with pytest.raises(StokerError, match=message):
        class_folders(make(tmp_path / "photos", *names))


def test_a_rare_suffix_is_read_unless_the_file_is_a_second_copy(tmp_path):
    make(tmp_path, "cats/a.jpg", "cats/a.CR2", "cats/a.pbm", "cats/b.jpe", "cats/c.pbm")
    assert [Path(path).name for path in class_folders(tmp_path)["cats"]] == ["a.jpg", "b.jpe", "c.pbm"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "WEBP"])
def test_an_image_without_a_suffix_is_not_left_out(tmp_path, kind):
    make(tmp_path, "cats/a.jpg")
    (tmp_path / "cats/LICENSE").write_text("Free to use.")
    plain("RGB", RED).save(tmp_path / "cats/download", format=kind)
    with pytest.raises(StokerError, match="download is an image without a suffix"):
        class_folders(tmp_path)


@pytest.mark.parametrize(("name", "kind"), [("a.jpg.1", "JPEG"), ("b.png_large", "PNG"), ("c.2019", "BMP")])
def test_an_image_with_a_strange_suffix_is_refused_with_a_way_to_leave_it_out(tmp_path, name, kind):
    plain("RGB", RED).save(make(tmp_path, "cats/a.jpg") / "cats" / name, format=kind)
    with pytest.raises(StokerError, match=f"{name} is an image without a suffix that says so.*with a dot"):
        class_folders(tmp_path)


@pytest.mark.parametrize("name", ["dogs", "cats/more", "cats/b.jpg"])
@pytest.mark.parametrize("circular", [False, True])
def test_a_broken_link_is_refused_at_any_depth(tmp_path, name, circular):
    link = make(tmp_path, "cats/a.jpg") / name
    link.symlink_to(link if circular else "unmounted")
    with pytest.raises(StokerError, match=f"{name} is a broken link to "):
        class_folders(tmp_path)


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    folder = make(tmp_path / "photos", "cats/a.jpg")
    (folder / "dogs").symlink_to(make(tmp_path / "elsewhere", "b.jpg"))
    assert class_folders(folder)["dogs"] == [str(folder / "dogs/b.jpg")]
    (folder / "cats/up").symlink_to("..")
    with pytest.raises(StokerError, match="over 32 folders deep"):
        class_folders(folder)


def test_a_read_only_folder_works_and_gains_no_file(tmp_path):
    make(tmp_path, "cats/a.jpg")
    before = sorted(tmp_path.rglob("*"))
    for path in (tmp_path, *before):
        path.chmod(0o555)
    files = index(tmp_path)
    files.fingerprint()
    assert files.read(0).getpixel((0, 0)) == RED
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_that_changes_or_goes_after_indexing_is_noticed(tmp_path):
    make(tmp_path, "cats/a.jpg", "cats/b.jpg")
    os.utime(tmp_path / "cats/a.jpg", (0, 0))
    files = index(tmp_path)
    plain("RGB", GREY).save(tmp_path / "cats/a.jpg", format="BMP")  # of the same size
    (tmp_path / "cats/b.jpg").unlink()
    with pytest.raises(StokerError, match=r"a\.jpg has changed since it was indexed"):
        files.read(0)
    with pytest.raises(StokerError, match=r"b\.jpg: No such file"):
        files.read(1)


def test_the_fingerprint_follows_content_and_not_place_or_time(tmp_path):
    first = make(tmp_path / "first", "cats/a.jpg", "cats/b.jpg")
    second = shutil.copytree(first, tmp_path / "second")
    os.utime(second / "cats/a.jpg", (0, 0))
    assert index(first).fingerprint() == index(second).fingerprint()
    plain("RGB", GREY).save(second / "cats/b.jpg", format="BMP")
    assert index(first).fingerprint() != index(second).fingerprint()


def test_a_sampled_fingerprint_still_covers_every_size(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "HASHED_FILES", 1)
    before = index(make(tmp_path, "cats/a.jpg", "cats/b.jpg")).fingerprint()
    os.truncate(tmp_path / "cats/b.jpg", 10)
    assert index(tmp_path).fingerprint() != before
