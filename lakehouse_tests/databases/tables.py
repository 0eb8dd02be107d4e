"""The workload's tables. Columns whose types differ by database come from `postgres` and `mysql`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from lakehouse_tests.databases import values


@dataclass
class Column:
    type: str
    make: Callable
    nullable: bool = True
    default: str | None = None

    @property
    def definition(self):
        words = [self.type]
        if not self.nullable:
            words.append("NOT NULL")
        if self.default:
            words.append(f"DEFAULT {self.default}")
        return " ".join(words)

    def value(self, rng):
        return None if self.nullable and rng.random() < 0.15 else self.make(rng)


@dataclass
class Table:
    name: str
    key: dict[str, str]  # names and SQL types
    columns: dict[str, Column]  # all but the key's
    key_pool: list[tuple] = field(default_factory=list)  # small, so that keys are used again after a delete

    @property
    def definition(self):
        parts = [f"{name} {kind} NOT NULL" for name, kind in self.key.items()]
        parts += [f"{name} {column.definition}" for name, column in self.columns.items()]
        if self.key:
            parts.append(f"PRIMARY KEY ({', '.join(self.key)})")
        return f"CREATE TABLE {self.name} ({', '.join(parts)})"


def samples(database):
    """Every common type."""
    return Table("samples", {"id": "int"}, dict(database.sample_columns), list(product(range(30))))


def documents(database):
    """Large values, which PostgreSQL leaves out of an event when they did not change."""
    columns = {"title": Column("varchar(80)", values.text), **database.large_columns}
    return Table("documents", {"id": "bigint"}, columns, list(product(range(2**53, 2**53 + 10))))


def order_lines():
    """A composite key, and the columns that DDL changes."""
    columns = {
        "quantity": Column("int", values.signed(32), nullable=False),
        "price": Column("decimal(8,2)", values.decimal(8, 2)),
        "code": Column("int", values.signed(16)),
        "legacy": Column("varchar(80)", values.text),
        "remark": Column("varchar(80)", values.text, default="'none'"),
    }
    pool = list(product(range(6), ["", "1", "01", "a,b", "Ü 'x'"]))
    return Table("order_lines", {"order_id": "int", "sku": "varchar(20)"}, columns, pool)


def visits():
    """No key, and so few values that equal rows are common."""
    columns = {
        "page": Column("varchar(20)", values.one_of("/", "/cart")),
        "seconds": Column("int", values.one_of(1, 2)),
    }
    return Table("visits", {}, columns)


def plain(name):
    """For tables that a schema dump may lack, so their types must show in JSON alone."""
    columns = {"label": Column("varchar(80)", values.one_of("spring sale", "Zoë's", "10% off"))}
    return Table(name, {"id": "int"}, columns, list(product(range(12))))
