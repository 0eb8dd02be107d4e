"""Reading small files together, or a large one in threads, gives what reading one block after another does."""

import io
import pickle
import random
from dataclasses import replace

import pyarrow as pa
import pytest

from lakehouse.aws.sdk import Address
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import buffering, readers, text
from lakehouse.formats.file_names import delivery_of, is_full_load
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.landed_files import LandedFile, local_stamp
from lakehouse.formats.masks import Masks
from lakehouse.formats.read_tasks import REPORT, FileInput, Reader, bundled
from lakehouse.formats.shape import Column
from lakehouse_tests.fuzz.mutations import damaged
from lakehouse_tests.support.reading import read, shape_of

SHAPE = shape_of({"id": "int", "note": "string", "at": "timestamp"})
ROW = b"I,1,a,2024-06-13 15:00:00\n"
HEADER = b"op,id,note,at\n"
ODD = {
    "a bad value": b"I,x,a,\n",
    "an open quote": b'I,1,a,"\n',
    "a lone quote": ROW + b'"\n',
    "a closing quote": b'",\n' + ROW,
    "a cut time": b"I,1,a,2024-06-13 15:00:00.1234567\n",
    "a word for null": b"I,1,a,NULL\n",
    "a long text": b"I,1," + b"a" * 8000 + b",\n",
    "a header": HEADER + ROW,
    "only a header": HEADER,
    "a blank first line": b"\n" + ROW,
    "only a blank line": b"\n",
    "semicolons": ROW.replace(b",", b";"),
    "other bytes": b"I,1,\xff,\n",
}


def landed(folder, contents):
    files = []
    for number, content in enumerate(contents):
        path = folder / f"20240613-15000{number}000.csv"
        path.write_bytes(content)
        file = LandedFile(path.name, str(path), len(content), local_stamp(path.stat()), 0)
        files.append(FileInput(file, is_full_load(path.name), delivery=delivery_of(path.name, "dms")))
    return files


def rows_and_outcomes(batches):
    rows = [row for batch in batches for row in batch.to_pylist()]
    outcomes = [outcome for row in rows if row[REPORT] for outcome in pickle.loads(row[REPORT])]
    return [row for row in rows if not row[REPORT]], outcomes


def batches_of_bundle(files, reader=None):
    """Return how many batches the files make, once they have given the same as one by one."""
    reader = reader or Reader(SHAPE, Masks())
    together = list(reader.bundle(files))
    assert rows_and_outcomes(together) == rows_and_outcomes(batch for one in files for batch in reader.file(one))
    return len(together)


@pytest.mark.parametrize("header", [b"", HEADER, b"Changes\n\n" + HEADER])
def test_small_files_make_one_batch_and_keep_their_lines(tmp_path, header):
    bodies = [ROW, b'U,2,"b\r\nc",\r\n\r\nD,3,,\r\n', b"I,4,d,\rI,5,e,\r", b"I,6,f,"]
    files = landed(tmp_path, [header + body for body in bodies])
    shape = replace(SHAPE, columns={**SHAPE.columns, "added": Column(pa.int32(), default="7")}, is_private=True)
    reader = Reader(shape, Masks(masked={"note": "hash"}))
    assert bundled(files, shape) == [files] and batches_of_bundle(files, reader) == 2
    rows, _ = rows_and_outcomes(reader.bundle(files))
    assert [row["_cdc_line"] - header.count(b"\n") for row in rows] == [1, 1, 4, 1, 2, 1]


@pytest.mark.parametrize("odd", ODD)
def test_an_odd_file_among_small_ones_changes_no_other(tmp_path, odd):
    for contents in ([ODD[odd], ROW], [ROW, ODD[odd]], [ODD[odd], ODD["a closing quote"]], [ODD[odd]] * 2):
        assert batches_of_bundle(landed(tmp_path, contents))


def test_damaged_small_files_give_the_same_together(tmp_path):
    chance = random.Random(1)
    for _ in range(60):
        contents = [ROW, *(damaged(ROW + b'U,2,"b\nc",\n', chance) or ROW for _ in range(2))]
        assert batches_of_bundle(landed(tmp_path, chance.sample(contents, 2)))


def test_a_small_file_that_has_gone_or_changed_counts_as_moved(tmp_path):
    files = landed(tmp_path, [ROW] * 3)
    (tmp_path / files[0].file.path).unlink()
    (tmp_path / files[1].file.path).write_bytes(ROW * 2)
    _, outcomes = rows_and_outcomes(Reader(SHAPE, Masks()).bundle(files))
    assert [outcome.has_moved for outcome in outcomes] == [True, True, False]


def test_small_objects_on_s3_are_read_together_unless_one_has_changed(tmp_path, aws):
    files = []
    for one in landed(tmp_path, [ROW] * 3):
        etag = aws.s3.put_object(Bucket=aws.bucket, Key=one.file.path, Body=ROW)["ETag"].strip('"')
        file = one.file._replace(url=f"s3://{aws.bucket}/{one.file.path}", stamp=f"{len(ROW)}:{etag}")
        files.append(one._replace(file=file))
    reader = Reader(SHAPE, Masks(), Address("s3", "us-east-1", aws.url, None))
    assert batches_of_bundle(files, reader) == 2
    aws.s3.put_object(Bucket=aws.bucket, Key=files[1].file.path, Body=ROW * 2)
    assert [outcome.has_moved for outcome in rows_and_outcomes(reader.bundle(files))[1]] == [False, True, False]


def test_threads_keep_the_order_and_the_lines_of_a_large_file(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    reading = read(b"".join(b'I,%d,"a\r\nb"\r\nI,x,c\r\n' % key for key in range(100)))
    assert reading.rows("_cdc_line", "id", "note") == [(3 * key + 1, key, "a\r\nb") for key in range(100)]
    assert reading.bad("_cdc_line") == [(3 * key + 3,) for key in range(100)]


def test_the_first_trouble_holds_a_file_although_threads_read_ahead(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 20)
    good = b"I,1,aaaaaaaaaaaaaaa\n"
    content = good * 3 * buffering.ITEMS_IN_PLACE + b'I,1,"a\nI,2,b"\n' + good * 3 + b"\xff"
    with pytest.raises(UnreadableFileError, match="line 13: a quoted value runs over"):
        list(readers.read(io.BytesIO(content), shape_of(is_private=True), FileReport("a.csv")))
