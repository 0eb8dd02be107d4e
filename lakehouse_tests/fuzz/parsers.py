"""Targets for what is not a table's file: single values, schema dumps, and the samples that `init` guesses from."""

import io
from contextlib import suppress
from types import SimpleNamespace

import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.errors import ConfigError
from lakehouse.formats import rendering, values
from lakehouse.formats.landed_files import LandedFile
from lakehouse.formats.shape import Settings
from lakehouse.sources.files.discovery.survey import guess_table
from lakehouse.sources.schemas.dump import from_dump
from lakehouse_tests.fuzz import debezium, dms
from lakehouse_tests.fuzz.intake import assert_can_be_stored, showing
from lakehouse_tests.fuzz.mutations import damaged, overwritten
from lakehouse_tests.fuzz.samples import TEXTS
from lakehouse_tests.support import dumps
from lakehouse_tests.support.debezium import avro_file
from lakehouse_tests.support.files import parquet

SIZES = """CREATE TABLE t (a numeric(10,2) DEFAULT 1.5, b char(3) DEFAULT 'x', c timestamp(3) with time zone,
d float(24), e bit(1) DEFAULT B'1', f decimal(5,-2)[], g bytea DEFAULT '\\x00', h int DEFAULT ((-1))::int);"""
DUMPS = [dumps.PG_DUMP, dumps.MYSQL_DUMP, dumps.SQL_SERVER_SCRIPT, dumps.ORACLE_SCRIPT, SIZES, SIZES]


def value(chance):
    """A text is refused, or reads the same among others as alone, and again after it is written."""
    spelling = chance.choice(list(TEXTS))
    kind, sound = column_types.parse(spelling), TEXTS[spelling]
    text = damaged(chance.choice(sound).encode(), chance).decode(errors="replace")
    settings = Settings(decimal_mark=chance.choice([None, ".", ","]), date_order=chance.choice([None, "dmy", "mdy"]))

    def outcomes(texts, settings=settings):
        parsed = values.parse(pa.array(texts, pa.string()), kind, settings)
        parsed.values.validate(full=True)
        written = rendering.as_text(parsed.values).to_pylist()
        return [(row in parsed.faults, text) for row, text in enumerate(written)]

    with showing(spelling, text, settings):
        ((is_refused, written),) = alone = outcomes([text])
        assert outcomes([*sound, text]) == outcomes(sound) + alone
        if not is_refused and column_types.stored(kind) != pa.binary():  # bytes are written as text, and read as hex
            assert outcomes([written], Settings(decimal_mark=".")) == alone
    return not is_refused


def schema_dump(chance):
    """A dump is refused, or gives tables whose keys are among their columns and whose types can be stored."""
    text = damaged(chance.choice(DUMPS).encode(), chance).decode(errors="replace")
    tables = {}
    with showing(text), suppress(ConfigError):
        tables = from_dump(text, "schema.sql", {})
        for table in tables.values():
            assert set(table.key) <= {column.name for column in table.columns}
            for column in table.columns:
                assert_can_be_stored(column.type)
    return tables


def first_look(chance):
    """What `init` samples is passed over, or gives a guess with types that can be declared."""
    sound_parquet = parquet(Op=["I", "U"], id=[1, 2], note=["a", "b"])
    name, content = chance.choice(
        [
            *[("a.csv", dms.any_csv(chance)[0])] * 3,
            *[("a.json", b"\n".join(debezium.any_damage(one, chance) for one in debezium.any_events(chance)[1]))] * 3,
            ("a.parquet", overwritten(sound_parquet, chance)),
            ("a.avro", overwritten(avro_file(), chance)),
        ]
    )
    landing = SimpleNamespace(open=lambda file: io.BytesIO(content), key_file=lambda file: None)
    with showing(name, content):
        if guess := guess_table(landing, [LandedFile(name, name, len(content), "", 0)]):
            for spelling in guess.columns.values():
                column_types.parse(spelling)
    return guess
