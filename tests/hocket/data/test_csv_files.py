"""CSV files as people save them."""

import pyarrow as pa
import pytest

from hocket.data.csv_files import read_blocks

ROWS = [{"zip": "01234", "text": 'so,\n"so"'}, {"zip": "NA", "text": "é"}]
CLEAN = 'zip,text\n01234,"so,\n""so"""\nNA,é\n'


def read(content):
    blocks = read_blocks(pa.BufferReader(content), "in.csv")
    return [row for block in blocks for row in block.to_pylist()]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        f"\n{CLEAN}\n \n,\n,,,\n",
        'zip,text\r\n01234,"so,\n""so"""\r\nNA,é\r\n',
        'zip,text\r01234,"so,\n""so"""\rNA,é\r',
    ],
)
def test_a_file_gives_the_clean_files_rows(text):
    assert read(text.encode()) == ROWS


def test_unnamed_columns_and_long_cells_are_kept():
    long = "x" * 200_000
    assert read(f",text,\n0,{long},\n".encode()) == [
        {"Unnamed: 0": "0", "text": long, "Unnamed: 2": ""}
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'id,text\n1,"a\nb"\n2,"Best\n3,bad\n', "line 4: a quote does not end its cell"),
        (b'id,text\n1,"Best\n2,"bad"\n', "line 2: a quote does not end its cell"),
        (b"id,text\n\n1,a,b\n", "line 3: commas part it into 3 cell"),
        (b"id;text\n1;a,b\n", r"the header into \['id;text'\]"),
        (b"id,id\n1,2\n", "two columns of one name"),
        ("id,année\n1,2\n".encode("latin-1"), "is not UTF-8"),
        ("id,text\n1,2\n".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(content, cause):
    with pytest.raises(ValueError, match=f"^in.csv.*{cause}"):
        read(content)
