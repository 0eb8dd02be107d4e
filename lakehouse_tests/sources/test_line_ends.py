import io
import json
import random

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


@pytest.mark.parametrize("top", ['Op,id,"no\nte"', '"Sales\nreport"\rOp,id,note', 'Pipes ½"\rOp,id,"no\nte"'])
def test_an_lf_in_or_above_the_header_costs_no_row(top):
    assert read(f"{top}\rI,1,a\rI,2,b\r").rows() == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("end", ["\n", "\r"])
@pytest.mark.parametrize("size", ['12"', '½"', '12 "', '(12)"'])
def test_a_quote_inside_a_field_hides_no_line_end(end, size):
    notes = [f"{size} pipe", "bolt", size]
    assert read("".join(f"I,{key},{note}{end}" for key, note in enumerate(notes))).rows() == list(enumerate(notes))


@pytest.mark.parametrize(("inside", "end"), [("\n", "\r"), ("\r", "\n")])
def test_the_first_row_may_be_longer_than_a_block(inside, end):
    note = f"a{inside}" * 9 + "." * text.BLOCK_BYTES
    assert read(f'I,1,"{note}"{end}I,2,b{end}').rows() == [(1, note), (2, "b")]


@pytest.mark.parametrize("note", ['12"', 'a"b.', 'a,"', "a,"])
def test_json_s_quotes_hide_no_line_end(note):
    lines = [json.dumps({"op": "c", "after": {"id": key, "note": note}}).encode() for key in range(3)]
    assert [line.data for line in text.lines(io.BytesIO(b"\r".join(lines) + b"\r"))] == lines


@pytest.mark.parametrize("seed", range(4))
def test_any_valid_file_is_read_exactly(seed):
    chance = random.Random(seed)
    for _ in range(60):
        notes = [
            "a" + "".join(chance.choices('\r\r\n",;x ', k=chance.randrange(9))) for _ in range(chance.randint(1, 3))
        ]
        end = chance.choice(["\n", "\r\n", "\r"])
        rows = [f'I,{key},"' + note.replace('"', '""') + '"' for key, note in enumerate(notes)]
        content = end.join(chance.choice([[], ["Op,id,note"]]) + rows) + chance.choice([end, ""])
        assert read(content).rows() == list(enumerate(notes)), repr(content)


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


@pytest.mark.parametrize("delimiter", "^§ ")
@pytest.mark.parametrize(("inside", "end"), [("\n", "\r"), ("\r", "\n")])
def test_fields_are_quoted_between_any_declared_delimiter(delimiter, inside, end):
    note = inside.join(f"{key}{delimiter}b" for key in range(9))
    content = f'1{delimiter}"{note}"{end}2{delimiter}x{end}'
    assert read(content, shape_of(delimiter=delimiter), "LOAD1.csv").rows() == [(1, note), (2, "x")]


@pytest.mark.parametrize("end", ["", "\r"])
def test_the_only_row_needs_no_lf_after_it(end):
    shape = shape_of({"id": "int", "a": "string", "b": "string"})
    assert read(f'I,1,"a\nb",c{end}', shape).rows() == [(1, "a\nb", "c")]


@pytest.mark.parametrize("op", ["D", "d", "Delete", "UPDATE", '"insert"', " D ", '" D"', "\tD\xa0"])
def test_a_change_after_a_cr_is_not_given_to_the_table_of_the_row_before(op):
    with pytest.raises(UnreadableFileError, match="both CR and LF"):
        list(transactions.split(io.BytesIO(f"I,people,sales,1,x\r{op},notes,sales,7,x\n".encode())))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "fields",
    [
        ('"x\rD,7,x"', "y", "z"),
        ("x\rdeleted", "y", "z"),
        ("x\r", "U", "z"),
        ('"Sir,\r\nI, John"', "x\ry", "z"),
        ("x", "y", "grade\rD"),
    ],
)
def test_a_cr_that_starts_no_change_is_text(delimiter, fields):
    shape = shape_of({"id": "int", "a": "string", "b": "string", "c": "string"})
    content = delimiter.join(["I", "1", *fields]) + "\n" + delimiter.join("I2abc") + "\n"
    assert read(content, shape).rows() == [(1, *(field.strip('"') for field in fields)), (2, "a", "b", "c")]


def test_a_cr_before_a_row_s_own_op_hides_nothing():
    assert read("I,1,a\n\rI,2,b\n\r").rows() == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    "content",
    [
        "I,1,a,b,c\rI,2,a,b,c\rI,3,a,b,c\rI,4,a,b,c\n",
        "I,1,a,b,c\rI,2,a,b,c\rI,3,a,b,c\r\n",
        "\n1,a,b,c\r2,a,b,c\r3,a,b,c\r",
        f"I,1,a,b,{MANY_CRS}\nI,2,a,b,c\n",
        "Op,id,x,y,z,new\rI,1,a,b,c,d\n",
        "Op,id,x,y,z,new\rI,1,a,b,c,d\r\n",
    ],
)
def test_a_file_whose_lines_may_end_in_either_is_held(content):
    with pytest.raises(UnreadableFileError, match="both CR and LF"):
        read(content, shape_of({"id": "int", "x": "string", "y": "string", "z": "string"}))


@pytest.mark.parametrize("rest", ['", y",p,q', '",",p,q', '"\ny"', "y"])
def test_a_change_after_a_cr_is_found_behind_a_quoted_lf(rest):
    with pytest.raises(UnreadableFileError, match="both CR and LF"):
        list(transactions.split(io.BytesIO(f'I,people,sales,1,"x\n"\rD,notes,sales,7,{rest}\n'.encode())))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_long_file_of_crs_that_goes_on_with_lfs_is_held(end):
    top = f"I,people,sales,1,{'.' * 100_000}\r" * 200
    with pytest.raises(UnreadableFileError, match="both CR and LF"):
        list(transactions.split(io.BytesIO(f"{top}I,people,sales,2,x{end}D,notes,sales,7,y{end}".encode())))
