"""Files as people save them give the clean file's rows, or one line that names the fault."""

import bz2
import gzip
import lzma
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys_tools.data import lines
from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, criteo_rows, read, write

ROWS = click_rows()
TABLE = [HEADER, *ROWS]
CLEAN = as_text(TABLE)


def with_column(index, change, rows=ROWS):
    return [[*row[:index], row[index] and change(row[index]), *row[index + 1 :]] for row in rows]


def with_cell(line, index, cell):
    table = [list(row) for row in TABLE]
    table[line - 1][index] = cell
    return as_text(table)


def with_line(line, text):
    return as_text([*TABLE[: line - 1], [text], *TABLE[line - 1 :]])


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAVED_AS = {
    "tabs": as_text(TABLE, "\t"),
    "double colons": as_text(TABLE, "::"),
    "Hive's separator": as_text(TABLE, "\x01"),
    "semicolons": as_text(TABLE, ";"),
    "decimal commas": as_text(TABLE, ";").replace(".", ","),
    "quoted decimal commas": as_text(
        [HEADER, *with_column(1, lambda cell: f'"{cell.replace(".", ",")}"')]
    ),
    "thousands": as_text([HEADER, *with_column(2, lambda cell: f'"{int(cell):,}"')]),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": as_text(TABLE, end="\r\n"),
    "CR": as_text(TABLE, end="\r"),
    "no last line end": CLEAN[:-1],
    "UTF-16": as_text(TABLE, "\t", "\r\n").encode("utf-16"),
    "UTF-32": CLEAN.encode("utf-32"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "zero bytes at the start": "\0" * 64 + CLEAN,
    "quoted cells": as_text([[f'"{cell}"' for cell in row] for row in TABLE]),
    "spaces after commas": as_text(TABLE, ", "),
    "upper case": CLEAN.upper(),
    "decomposed accents": CLEAN.replace("ã", "a\u0303"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "blank rows": "\n" + as_text([*TABLE[:9], [""], [""] * 6, *TABLE[9:], [""]]),
    "title": "Clicks, March 2024\n\n" + CLEAN,
    "padded title": "Click report,,,,,\n" + CLEAN,
    "comments": "# exported today\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + as_text(TABLE, ";"),
    "header again": as_text([*TABLE[:100], HEADER, *TABLE[100:]]),
    "260.0 for 260": as_text(
        [HEADER, *with_column(0, "{}.0".format, with_column(3, "{}.0".format))]
    ),
    "true and false": as_text([HEADER, *with_column(0, lambda cell: str(cell == "1"))]),
    "other column order": as_text([row[::-1] for row in TABLE]),
    "pandas index": as_text([[str(n - 1) if n else "", *row] for n, row in enumerate(TABLE)]),
    "trailing separator": as_text(TABLE, end=",\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "two gzip members": gzip.compress(CLEAN[:999].encode()) + gzip.compress(CLEAN[999:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": zstd(CLEAN.encode()),
}

FAULTS = {
    "empty": ("", "line 1: the file is empty"),
    "header only": (as_text([HEADER]), "line 2: .* no rows"),
    "short row": (with_line(120, "1,2.5,3"), r"line 120: the row has 3 cell\(s\) .* 6 columns"),
    "long row": (with_line(3, "1,2.5,3,4,a,b,c"), r"line 3: the row has 7 cell\(s\)"),
    "label 2": (with_cell(77, 0, "2"), "line 77: column 'click': the label '2' is not 0 or 1"),
    "no label": (with_cell(301, 0, ""), "line 301: column 'click': the label is missing"),
    "one class": (as_text([HEADER, *with_column(0, lambda _: "0")]), "line 2 to 301: .*single"),
    "word for a number": (with_cell(9, 1, "free"), "line 9: column 'price': 'free' is not a"),
    "infinity": (with_cell(9, 1, "inf"), "line 9: column 'price': 'inf' is infinite"),
    "open quote": (with_cell(40, 4, '"oslo'), "line 40: a quote opens"),
    "long line": (with_line(250, "x" * (9 << 20)), "line 250: the line is longer than 8 MiB"),
    "truncated gzip": (gzip.compress(CLEAN.encode())[:-500], r"line 2\d\d: .* truncated"),
    "cp1252": (CLEAN.encode("cp1252"), r"line \d+: byte 0xe3 .* --encoding cp1252"),
    "bad byte after a CR": (b"click,city\r1,oslo\r\xff", "line 3: byte 0xff"),
    "UTF-16 that is not detected": (
        "клик,цена\n1,5\n0,7\n".encode("utf-16-le"),
        "line 1: .* --encoding utf-16-le",
    ),
    "half a UTF-16 character": ("a,b\n1,2\n".encode("utf-16-be") + b"\xdc\0", "line 3: byte 0xdc"),
    "workbook": (b"PK\x03\x04" + bytes(99), "line 1: .*Excel workbook"),
    "same name twice": (CLEAN.replace("views", "price"), "line 1: 2 columns are named 'price'"),
    "rounded id": (with_cell(5, 3, "1.23457E+15"), "line 5: column 'user_id': .* lost digits"),
    "totals": (CLEAN + "Total,1,1,,,\n", "line 302: .*'Total'"),
    "too wide": ("1," * 20_000 + "\n", "line 1: 20,001 columns are more than the limit"),
    "too many ids": (as_text([["1", *"a" * 600], ["0", *"b" * 600]]), "600 columns of ids"),
    "libffm": ("1 0:7:0.5 1:9:1\n0 0:3:0.5\n", "line 1: this is libffm text"),
    "libffm with tabs": ("1\t0:7:1\t1:9:1\n0\t0:3:1\n", "line 1: this is libffm text"),
    "libsvm": ("+1 7:0.5 9:1\n-1 3:1e-3\n", "line 1: this is libsvm text"),
    "cut Parquet": (b"PAR1\x15" + bytes(99), "row 1: the Parquet file is truncated"),
}


@pytest.fixture
def clean(tmp_path):
    return read(write(tmp_path / "clean.csv", CLEAN))[1]


def test_the_clean_file_gives_its_own_values(clean):
    assert [row["label"] for row in clean] == [row[0] == "1" for row in ROWS]
    assert [row["dense"] for row in clean] == [
        [np.float32(row[1]), float(row[2]) if row[2] else None] for row in ROWS
    ]
    assert [len(row["bag0"]) for row in clean] == [len(re.findall(r"\w+", row[5])) for row in ROWS]
    pairs = {(row[3], encoded["ids"][1]) for row, encoded in zip(ROWS, clean, strict=True)}
    assert len(pairs) == len({row[3] for row in ROWS}) == len({hashed for _, hashed in pairs})


@pytest.mark.parametrize("way", SAVED_AS)
def test_another_way_of_saving_gives_the_same_rows(way, clean, tmp_path):
    assert read(write(tmp_path / "saved", SAVED_AS[way]))[1] == clean


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_file_and_line(fault, tmp_path):
    content, message = FAULTS[fault]
    with pytest.raises(UserError, match=rf"^{re.escape(str(tmp_path))}/bad.csv: {message}"):
        read(write(tmp_path / "bad.csv", content))


def test_a_crlf_that_two_blocks_share_is_one_line_end():
    assert b"".join(lines._complete_lines("log.csv", iter(["abc\r", "\ny\r"]), 1)) == b"abc\ny\n"


def test_stray_quotes_in_a_tsv_are_text(tmp_path, capsys):
    table = [row[:4] + row[:3:-1] for row in TABLE]  # The city comes last.
    plain = [list(row) for row in table]
    for line, city in {5: '"deluxe', 6: 'screen 24"', 200: '"open', 301: '"last'}.items():
        table[line - 1][5], plain[line - 1][5] = city, city.lstrip('"')
    table[99][5], plain[99][5] = '"two\nlines"', "two lines"
    path = write(tmp_path / "log.tsv", as_text(table, "\t"))
    assert read(path)[1] == read(write(tmp_path / "plain.tsv", as_text(plain, "\t")))[1]
    assert "taken for text: 3, the first at line 5" in capsys.readouterr().err


def test_quoting_can_be_turned_off(clean, tmp_path):
    table = [list(row) for row in TABLE]
    table[4][4], table[8][4] = '"deluxe', 'screen 24"'
    path = write(tmp_path / "log.csv", as_text(table))
    with pytest.raises(UserError, match=r"line 5: .* --no-quotes"):
        read(path)
    rows = read(path, quotes=False)[1]
    assert [n for n, row in enumerate(rows) if row != clean[n]] == [3, 7]


def test_what_is_skipped_is_counted(tmp_path, capsys):
    read(write(tmp_path / "log.csv", "Report\n" + as_text([*TABLE[:9], [""], [""], *TABLE[9:]])))
    notes = capsys.readouterr().err
    assert "lines of text above the table skipped: 1, the first at line 1" in notes
    assert "blank lines skipped: 2, the first at line 11" in notes


@pytest.mark.parametrize("delimiter", ["^", "~|~", "§"])
def test_options_settle_what_cannot_be_detected(delimiter, clean, tmp_path):
    path = write(tmp_path / "log", as_text(TABLE, delimiter).encode("cp1252"))
    assert read(path, delimiter=delimiter, encoding="cp1252")[1] == clean


@pytest.mark.parametrize("mark", ".,")
def test_an_ambiguous_thousands_mark_needs_an_option(mark, tmp_path):
    rows = criteo_rows()
    grouped = with_column(2, lambda cell: f"{int(cell):,}".replace(",", mark), rows)
    path = write(tmp_path / "grouped.tsv", as_text(grouped, "\t"))
    with pytest.raises(UserError, match=r"line \d+: column 'I2': .* could be .* --decimal"):
        read(path)
    plain = read(write(tmp_path / "plain.tsv", as_text(rows, "\t")))[1]
    assert read(path, decimal="," if mark == "." else ".")[1] == plain


def test_criteo_is_read_alike_with_and_without_a_header(tmp_path):
    rows = criteo_rows()
    schema, bare = read(write(tmp_path / "train.txt", as_text(rows, "\t")))
    assert (len(schema.dense), len(schema.categorical), len(bare)) == (13, 26, 200)
    assert bare[0]["dense"] == [float(cell) if cell else None for cell in rows[0][1:14]]
    assert read(write(tmp_path / "named.csv", as_text([schema.columns, *rows])))[1] == bare


def test_a_first_row_that_starts_with_a_hash_is_no_comment(tmp_path):
    rows = criteo_rows()
    rows[0][0] = "#DIV/0!"
    with pytest.raises(UserError, match="line 1: column 'label': the label '#DIV/0!'"):
        read(write(tmp_path / "train.tsv", as_text(rows, "\t")))


def test_parquet_gives_the_rows_of_the_text(clean, tmp_path):
    click, price, views, user, city, tags = zip(*ROWS, strict=True)
    table = {
        "click": [cell == "1" for cell in click],
        "price": list(map(float, price)),
        "views": [int(cell) if cell else None for cell in views],
        "user_id": list(map(float, user)),
        "city": pa.array(city).dictionary_encode(),
        "tags": [cell.split("|") if cell else None for cell in tags],
    }
    pyarrow.parquet.write_table(pa.table(table), tmp_path / "log.parquet", row_group_size=70)
    assert read(tmp_path / "log.parquet")[1] == clean


def test_a_folder_is_read_in_natural_order(clean, tmp_path, capsys):
    folder = tmp_path / "days"
    write(folder / "day_2.csv", as_text(TABLE[:101]))
    write(folder / "day_9.tsv.gz", gzip.compress(as_text(ROWS[100:200], "\t").encode()))
    write(folder / "day_10.csv", as_text([row[::-1] for row in [HEADER, *ROWS[200:]]]))
    write(folder / "_SUCCESS", "")
    write(folder / "notes.pdf", "")
    assert read(folder)[1] == clean
    assert "notes.pdf" in capsys.readouterr().err
    (folder / "again").symlink_to(folder)
    with pytest.raises(UserError, match="are the same folder"):
        read(folder)


def test_a_later_file_must_have_the_columns(tmp_path):
    first = write(tmp_path / "a.csv", CLEAN)
    with pytest.raises(UserError, match=r"b\.csv: no column 'tags'"):
        read(first, write(tmp_path / "b.csv", as_text([row[:5] for row in TABLE])))
    with pytest.raises(UserError, match=r"c\.csv: no such file"):
        read(first, tmp_path / "c.csv")
