import gzip

import pytest

from loader_workers import StokerError
from loader_workers.data.tables import read_table

CLEAN = "image,word\na.png,007\nb c.png,NA\nd.png,null\né.png,it's\n"
ROWS = [("a.png", "007"), ("b c.png", "NA"), ("d.png", "null"), ("é.png", "it's")]


def read(tmp_path, content, name="labels.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_table(path, ("image", "file"), ("word", "label"), optional=[("fold",)]))


def pairs(rows):
    return [(row["image"], row["word"]) for _, row in rows]


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.rstrip(),
    "letter case": CLEAN.replace("image,word", "IMAGE,Word"),
    "other names": CLEAN.replace("image,word", "file,label"),
    "title": "Each image, and its word; 2024\n\n" + CLEAN,
    "title padded by a spreadsheet": "Words;\n;\n" + CLEAN.replace(",", ";"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": "".join(f'"{image}","{word}"\n' for image, word in [("image", "word"), *ROWS]),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "row numbers and another order": ",word,image\n" + "".join(f"0,{word},{image}\n" for image, word in ROWS),
    "CRLF in text mode": CLEAN.replace("\n", "\r\r\n"),
    "repeated header": CLEAN.replace("d.png", "image,word\nd.png"),
    "repeated header, spelled otherwise": CLEAN.replace("d.png", '"Image", WORD,\nd.png'),
    "joined files with marks": "\ufeff" + CLEAN.replace("d.png", '\ufeff"image",word\nd.png'),
    "a mark before a row": CLEAN.replace("d.png", "\ufeffd.png"),
    "joined files with titles": "Words, 2024\n" + CLEAN.replace("d.png", "Words, 2024\nimage,word\nd.png"),
    "a comma in a column's name": CLEAN.replace(",", "\t").replace("\n", "\tsize (w,h)\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows_and_labels_stay_text(tmp_path, form):
    assert pairs(read(tmp_path, FORMS[form])) == ROWS


def test_gzip_is_read(tmp_path):
    assert pairs(read(tmp_path, gzip.compress(CLEAN.encode()), "labels.csv.gz")) == ROWS


def test_only_the_header_decides_the_separator(tmp_path):
    rows = read(tmp_path, 'image;word\na.png;1,5\nb.png;"x;""y"""\nc.png;u\u2028v\x85w\tz\nd.png;5"\n')
    assert [word for _, word in pairs(rows)] == ["1,5", 'x;"y"', "u\u2028v\x85w\tz", '5"']


def test_rows_carry_their_line_in_the_file(tmp_path):
    rows = read(tmp_path, 'Title\nimage,word,note,Fold\n\na.png,x,"two\nlines",3\nb.png,y,,4\n')
    assert rows == [
        (4, {"image": "a.png", "word": "x", "fold": "3"}),
        (6, {"image": "b.png", "word": "y", "fold": "4"}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ": no row near the top names the columns image/file and word/label"),
        ("a.png,x\n", ": no row near the top names"),
        ("title\n" * 101 + CLEAN, ": no row near the top names"),
        ("image,word,WORD\n", ", line 1: more than one column is named 'word'"),
        ("image,word\na.png,x\nb.png\n", ", line 3: nothing in the column 'word'"),
        ("image,word\n,x\n", ", line 2: nothing in the column 'image'"),
        ("image,word\na.png,1,5\n", ", line 2: 3 cells under 2 columns"),
        ('image,word\na.png,"x\nb.png,y\n', ", line 2: .*quotation mark"),
        ('image,word\na.png,"x\nb.png,y"\n', ", line 2: the word runs over several lines"),
        (f"image,word\na.png,{'x' * 131_073}\n", r", line 2: field larger than field limit \(131072\)"),
        (CLEAN.encode("cp1252"), ", line 5: the byte 0xe9 is not UTF-8"),
        (CLEAN.replace("\n", "\r"), ", line 1: lines end in CR alone"),
        (CLEAN.replace("\n", "\r") + "\n", ", line 1: lines end in CR alone"),
        (CLEAN.replace("NA\n", "NA\r"), ", line 3: a row ends in CR alone"),
        (CLEAN + 'a.png,"x\ry"\n', ", line 6: the word runs over several lines"),
        (CLEAN + "word,image\nx,a.png\n", ", line 6: a second header.*same order"),
        (CLEAN + "file,label\na.png,x\n", ", line 6: a second header"),
        ("image,word\na.png,x\n".encode("utf-16-le"), ", line 1: NUL bytes, as in UTF-16"),
        (b"PK\x03\x04\x14\x00", r" is a zip archive \(as \.xlsx"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_table_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(StokerError, match=f"labels.csv{message}"):
        read(tmp_path, content)


def test_data_may_hold_the_names_of_columns(tmp_path):
    rows = read(tmp_path, "word,image,kind\nword,a.png,image\nimage,b.png,word\nlabel,c.png,\n")
    assert pairs(rows) == [("a.png", "word"), ("b.png", "image"), ("c.png", "label")]
    (tmp_path / "a.csv").write_text("word,count\nword,7\nword,count\ncount,8\n")
    assert [row["word"] for _, row in read_table(tmp_path / "a.csv", ("word",))] == ["word", "count"]
