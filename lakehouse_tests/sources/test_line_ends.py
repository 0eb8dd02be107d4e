import io

import pytest

from lakehouse.errors import UnreadableFileError
from lakehouse.sources import text
from lakehouse.sources.dms import transactions
from lakehouse_tests.support.reading import read, shape_of

MANY_CRS = "\r".join("abcdefghijklm")


@pytest.mark.parametrize("block_bytes", [7, text.BLOCK_BYTES])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("notes", [[MANY_CRS], [MANY_CRS, "x"], ['12" pipe', MANY_CRS], [f'say ""{MANY_CRS}""']])
def test_crs_in_a_quoted_value_do_not_end_lines(monkeypatch, block_bytes, end, notes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    fields = [f'"{note}"' if "\r" in note else note for note in notes]
    reading = read("".join(f"I,{key},{field}{end}" for key, field in enumerate(fields)))
    assert reading.rows() == [(key, note.replace('""', '"')) for key, note in enumerate(notes)]
    assert not reading.bad()


def test_lfs_in_quoted_values_do_not_end_lines():
    assert read('Op,id,note\rI,1,"a\nb\nc"\rI,2,"d\ne"\r').rows() == [(1, "a\nb\nc"), (2, "d\ne")]


def test_a_file_of_crs_may_be_longer_than_the_longest_row():
    note = "a\n" + "." * 100_000
    reading = read("".join(f'I,{key},"{note}"\r' for key in range(200)))
    assert reading.rows() == [(key, note) for key in range(200)]


def test_crs_in_one_tables_value_leave_the_other_tables_rows():
    first, second = f'I,people,sales,1,"{MANY_CRS}"', "I,notes,sales,1,x"
    pieces = transactions.split(io.BytesIO(f"{first}\n{second}\n".encode()))
    assert {piece.table: piece.records["raw"].to_pylist() for piece in pieces} == {
        "sales.people": [first],
        "sales.notes": [second],
    }


@pytest.mark.parametrize(
    "content",
    [
        "I,1,a,b,c\rI,2,a,b,c\rI,3,a,b,c\rI,4,a,b,c\n",
        f"I,1,a,b,{MANY_CRS}\nI,2,a,b,c\n",
        "Op,id,x,y,z,new\rI,1,a,b,c,d\n",
        "Op,id,x,y,z,new\rI,1,a,b,c,d\r\n",
    ],
)
def test_a_file_whose_lines_may_end_in_either_is_held(content):
    with pytest.raises(UnreadableFileError, match="both CR and LF"):
        read(content, shape_of({"id": "int", "x": "string", "y": "string", "z": "string"}))
