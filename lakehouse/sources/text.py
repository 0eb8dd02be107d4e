"""Text files as numbered lines, whatever their encoding, line ends and compression."""

from __future__ import annotations

import codecs
import gzip
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from lakehouse.errors import UnreadableFileError
from lakehouse.iceberg import sql
from lakehouse.sources.layout import MAX_ROW_BYTES, RECORD_NUMBER, TOO_LARGE, load, url_of_record
from lakehouse.sources.listing import HEAD_BYTES, LandedFile

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
JAVA_NAMES = {"mac-roman": "x-MacRoman", "cp932": "windows-31j", "cp949": "x-windows-949", "utf-8-sig": "utf-8"}
MAX_WIDE_FILE_BYTES = 128 * 2**20
SIGNATURES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"PAR1": "Parquet, but not named .parquet"}


@dataclass(frozen=True)
class TextForm:
    encoding: str | None = None
    """None is UTF-8, or Windows-1252 in a file that is not UTF-8 anywhere."""
    line_end: str = "\n"

    @property
    def is_wide(self) -> bool:
        return (self.encoding or "").startswith(("utf-16", "utf-32"))

    def lines(self, spark: SparkSession, files: Sequence[LandedFile], careful: bool) -> DataFrame:
        """Rows with `_url`, `_line`, `_raw` and `_fault`. A line keeps the CR of a CRLF."""
        reader = spark.read.format("text").option("lineSep", self.line_end).option("wholetext", self.is_wide)
        read = load(reader, files).selectExpr(f"{url_of_record(files)} AS _url", f"{RECORD_NUMBER} AS _line", "value")
        if self.is_wide:  # a line end is several bytes, so decode before splitting
            text = f"ltrim('\ufeff', {self._decode(self.encoding)})"
            read = read.selectExpr("_url", f"posexplode(split({text}, {sql.text(self.line_end)})) AS (_place, value)")
            read = read.selectExpr("_url", "_place + 1L AS _line", "value")
        raw, valid = "value", "is_valid_utf8(value)"
        if self.encoding not in (None, "utf-8") and not self.is_wide:
            raw = self._decode(self.encoding)
            valid = f"NOT contains({raw}, '\ufffd')"
        elif careful:
            accented = "is_valid_utf8(value) AND octet_length(value) > length(value)"
            is_utf8 = "true" if self.encoding else f"bool_or({accented}) OVER (PARTITION BY _url)"
            read = read.selectExpr("*", f"{is_utf8} AS _utf8")
            western = self._decode("windows-1252")
            raw = f"CASE WHEN {valid} THEN value WHEN _utf8 THEN make_valid_utf8(value) ELSE {western} END"
            valid = f"({valid} OR NOT _utf8 AND NOT contains({western}, '\ufffd'))"
        undecodable = f"it is not valid {self.encoding or 'UTF-8'}. Correct the line, or set `source.encoding`"
        fault = (
            f"CASE WHEN octet_length(value) > {MAX_ROW_BYTES} THEN {sql.text(TOO_LARGE)} "
            f"WHEN NOT {valid} THEN {sql.text(undecodable)} END"
        )
        return read.selectExpr("_url", "_line", f"{raw} AS _raw", f"{fault} AS _fault")

    @staticmethod
    def _decode(encoding: str | None) -> str:
        name = JAVA_NAMES.get(encoding or "", (encoding or "").replace("-le", "le").replace("-be", "be"))
        return f"decode(CAST(value AS binary), {sql.text(name)})"


def sniff_text(file: LandedFile, stream: IO[bytes], encoding: str | None) -> tuple[TextForm, str]:
    """The file's form, and its first whole lines."""
    head, is_whole = _head(file, stream)
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(head) or encoding
    if kind := next((kind for signature, kind in SIGNATURES.items() if head.startswith(signature)), None):
        raise UnreadableFileError(f"it is {kind}. Save it as CSV, or rename it")
    try:
        text = codecs.getincrementaldecoder(encoding or "utf-8")().decode(head)
    except UnicodeError:
        text = head.decode(encoding or "cp1252", "replace")
    if sum(text[:4096].count(control) for control in "\0\1\2\3\4\5\6\7") > len(text[:4096]) / 100 + 1:
        raise UnreadableFileError("it is not text. Remove it, or set `source.encoding`")
    form = TextForm(encoding, "\r" if "\r" in text and text.count("\r") > 2 * text.count("\n") else "\n")
    if form.is_wide and file.size > MAX_WIDE_FILE_BYTES:
        raise UnreadableFileError(f"it is {encoding} and over {MAX_WIDE_FILE_BYTES // 2**20} MiB. Save it as UTF-8")
    return form, (text if is_whole else text.rpartition(form.line_end)[0]).lstrip("\ufeff")


def _head(file: LandedFile, stream: IO[bytes]) -> tuple[bytes, bool]:
    zipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    if file.size and zipped != file.path.endswith(".gz"):  # Spark goes by the name
        raise UnreadableFileError(
            "it is gzipped, so end its name in .gz" if zipped else "it is named .gz but is not gzip"
        )
    source = gzip.GzipFile(fileobj=stream) if zipped else stream
    head = b""
    try:
        while len(chunk := source.read(HEAD_BYTES)) == HEAD_BYTES:
            head += chunk
            if b"\n" in chunk or b"\r" in chunk:
                return head, False
            if len(head) > MAX_ROW_BYTES:
                raise UnreadableFileError(f"line 1 is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Shorten it")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableFileError(f"its gzip is damaged ({error}). Deliver it again") from None
    return head + chunk, True


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[:512:2], head[1:512:2]
    if len(odd) > 2 and odd.count(0) > len(odd) * 0.6 and even.count(0) < len(even) * 0.1:
        return "utf-16-le"
    if len(odd) > 2 and even.count(0) > len(even) * 0.6 and odd.count(0) < len(odd) * 0.1:
        return "utf-16-be"
    return None
