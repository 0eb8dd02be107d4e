"""One entry of `reports:`."""

from typing import NamedTuple, Self

from pydantic import Field, PrivateAttr, model_validator

from lakehouse.config.base import Mistake, Section, Text, require_among


class Aggregate(NamedTuple):
    function: str
    argument: str


def simple_aggregate(measure: str) -> Aggregate | None:
    """Return the parts of a measure that is one call of count, sum, avg, min or max."""
    import sqlglot  # slow to import, and only opening balances need it
    from sqlglot import exp

    try:
        call = sqlglot.parse_one(measure, dialect="spark")
    except sqlglot.errors.SqlglotError:
        return None
    if not isinstance(call, exp.Count | exp.Sum | exp.Avg | exp.Min | exp.Max) or isinstance(call.this, exp.Distinct):
        return None
    # The argument stays as written, since Spark and not sqlglot gives it its meaning.
    return Aggregate(call.key, measure[measure.index("(") + 1 : measure.rindex(")")].strip())


class Report(Section):
    table: str
    group_by: list[str] = Field(default_factory=list)
    """Columns of the table."""
    measures: dict[str, str] = Field(min_length=1)
    """Column name: SQL aggregate."""
    where: str | None = None
    opening_balances: list[dict[str, Text | None]] = Field(default_factory=list)
    """Figures from before the table existed: one entry per group."""
    description: str | None = None

    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name

    def weight_of(self, average: str) -> str | None:
        """The count measure that says how many values stand behind an opening average."""
        aggregates = {simple_aggregate(sql): name for name, sql in self.measures.items()}
        averaged = simple_aggregate(self.measures[average])
        arguments = [averaged.argument if averaged else "", "*", "1"]
        return next((name for arg in arguments if (name := aggregates.get(Aggregate("count", arg)))), None)

    @model_validator(mode="after")
    def _check_balances(self) -> Self:
        for name in self.measures:
            if name in self.group_by:
                raise Mistake(f"`{name}` is also in group_by. Give the measure another name.", "measures", name)
            if self.opening_balances and not simple_aggregate(self.measures[name]):
                raise Mistake("with opening balances, a measure is one count, sum, avg, min or max.", "measures", name)
        for index, balance in enumerate(self.opening_balances):
            place = ("opening_balances", index)
            if missing := [column for column in self.group_by if column not in balance]:
                raise Mistake(f"say which `{missing[0]}` this balance belongs to.", *place)
            for name in balance:
                require_among(name, [*self.group_by, *self.measures], "a column of the report", *place, name)
                aggregate = simple_aggregate(self.measures[name]) if name in self.measures else None
                if aggregate and aggregate.function == "avg" and balance.get(self.weight_of(name) or "") is None:
                    raise Mistake("an average needs a weight. Add a count(*) measure and its balance.", *place, name)
        return self
