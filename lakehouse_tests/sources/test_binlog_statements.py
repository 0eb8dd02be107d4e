"""Which of a binlog's statements make a table be read again."""

import pytest

from lakehouse.sources.live.mysql.statements import summary

TABLES = ["shop.notes", "shop.people"]


@pytest.mark.parametrize(
    ("statement", "doubted"),
    [
        ("/* app */ UPDATE notes SET a = 1", ["shop.notes"]),
        ("ALTER TABLE notes ADD a int NOT NULL", ["shop.notes"]),
        ("ALTER TABLE notes DROP PARTITION p1", ["shop.notes"]),
        ("ALTER TABLE notes EXCHANGE PARTITION p1 WITH TABLE people", TABLES),
        ("RENAME TABLE notes TO _notes_del, _notes_gho TO notes", ["shop.notes"]),
        ("TRUNCATE Notes", ["shop.notes"]),
        ("XA ROLLBACK X'61',X'',1", TABLES),
        ("ROLLBACK TO `a`", ["shop.people"]),
        ("TRUNCATE notes", []),
        ("ALTER TABLE notes ADD a int DEFAULT NULL", []),
        ("ALTER TABLE notes ADD PARTITION (PARTITION p2 VALUES LESS THAN (9))", []),
        ("CREATE INDEX i ON notes (a) /* DROP */", []),
        ("CREATE TABLE fresh (a int REFERENCES people (id))", []),
    ],
)
def test_a_statement_puts_the_tables_that_it_may_change_in_doubt(statement, doubted):
    events = [("Table_map", "table_id: 9 (shop.people)"), ("Query", f"use `shop`; {statement}")]
    assert summary(events, "shop", TABLES) == (True, set(doubted))


def test_other_databases_do_not_concern_us():
    events = [
        ("Query", "BEGIN"),
        ("Table_map", "table_id: 9 (shop2.notes)"),
        ("Query", "use `other`; DROP TABLE notes"),
    ]
    assert summary(events, "shop", TABLES) == (False, set())
