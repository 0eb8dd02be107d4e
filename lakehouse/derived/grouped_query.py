"""Take a grouped query apart, if it is one whose rows depend on nothing but its groups' rows. Needs no Spark."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.tokenizer_core import Token

from lakehouse.config.query import dialect
from lakehouse.iceberg import sql

CLAUSES = {"expressions", "from_", "joins", "where", "group", "having", "order"}
GROUPINGS = (exp.Rollup, exp.Cube, exp.GroupingSets, exp.Tuple)
# Each gives the same value for the same input, at any time.
FUNCTIONS = re.compile(
    r"""string|int|bigint|double|boolean|date|timestamp|if|coalesce|nullif|nvl|ifnull|isnull|isnotnull|greatest|least
    |abs|sign|b?round|floor|ceil(ing)?|p?mod|pow(er)?|sqrt|try_divide|width_bucket
    |year|quarter|month|day|dayofmonth|dayofweek|dayofyear|weekday|weekofyear|hour|minute|second|date_part|date_trunc
    |trunc|date_format|to_date|last_day|date_add|date_sub|add_months|datediff|make_date|from_utc_timestamp
    |lower|upper|initcap|[lr]trim|[lr]pad|length|substr|left|right|concat(_ws)?|replace|split_part|startswith|endswith
    |contains|regexp_extract|regexp_replace|get_json_object|size|array_contains|(try_)?element_at""",
    re.VERBOSE | re.IGNORECASE,
)
# All else that may stand before a bracket. sqlglot must understand these.
SYNTAX = re.compile(
    r"""select|from|join|on|using|where|group\s+by|having|order\s+by|and|or|not|in|between|like|case|when|then|else
    |distinct|filter|over|as|union|all|exists|div|(try_)?cast|decimal|numeric|extract|trim|substring
    |count|count_if|sum|avg|min|max|bool_and|bool_or|median|stddev(_pop|_samp)?|variance|var_pop""",
    re.VERBOSE | re.IGNORECASE,
)
MOVING_DATES = re.compile(r"(?i)\s*(now|today|tomorrow|yesterday)\b")
TYPED_LITERAL = re.compile(
    r"(?i)(date|timestamp(_[ln]tz)?)\s*'[\d:. T-]+'|interval\s+\d+\s+[a-z]+|(?<![\w.])\d[\d.]*(bd|[lsydf])\b"
)
CALL, LITERAL = "_cdc_call_", "_cdc_literal"


class NotIncrementalError(Exception):
    """The report must be recomputed. The message says why."""


class Input(NamedTuple):
    table: str
    alias: str
    is_optional: bool
    """Whether it is on the right of a left join."""


class Link(NamedTuple):
    """The rows of `other` count only where their column equals this input's. All four are in lower case."""

    alias: str
    column: str
    other: str
    other_column: str


class Measure(NamedTuple):
    """One call of an aggregate function."""

    call: str
    function: str | None
    """count, sum or avg, if that over `argument` is all that it does."""
    argument: str


@dataclass(frozen=True)
class Grouped:
    """The parts of a grouped query, each as SQL."""

    inputs: list[Input]
    columns: dict[str, set[str]]
    """Those that are read, of each table."""
    links: list[Link]
    keys: list[str]
    measures: list[Measure]
    where: str
    outputs: list[str]
    """The report's columns, in terms of `key(i)` and `measure(i)`. So is `having`."""
    having: str
    understood: str
    """The whole query as it was understood, for Spark to confirm."""
    _select: exp.Select

    def source(self, relations: Mapping[str, str]) -> str:
        """Return the FROM clause, with the SQL in `relations` standing for each alias."""
        select = self._select.copy()
        for one, table in zip(self.inputs, _tables(select), strict=True):
            table.replace(exp.Var(this=f"{relations[one.alias]} AS {sql.name(one.alias)}"))
        parts = [select.args["from_"], *(select.args.get("joins") or [])]
        return " ".join(map(_text, parts))


def key(index: int) -> str:
    return f"_cdc_key_{index}"


def measure(index: int) -> str:
    return f"_cdc_measure_{index}"


@cache
def names_in(select_sql: str) -> frozenset[str]:
    """Return every name in the query, in lower case, or none if its text shows that `parse` would refuse it."""
    try:
        select = _plain_select(select_sql)
        _tables(select)
    except NotIncrementalError:
        return frozenset()
    names = select.find_all(exp.Identifier) if select.find(exp.Group, exp.AggFunc) else ()
    return frozenset(one.name.lower() for one in names)


def parse(select_sql: str, find_table: Callable[[str], tuple[str, Collection[str]]]) -> Grouped:
    """Return the query's parts. `find_table` gives the name and columns of a table as written."""
    select = _plain_select(select_sql)
    found = [(table, *find_table(".".join(part.name for part in table.parts))) for table in _tables(select)]
    inputs = [
        Input(name, table.alias_or_name.lower(), isinstance(table.parent, exp.Join) and table.parent.side == "LEFT")
        for table, name, _ in found
    ]
    if len({one.alias for one in inputs}) < len(inputs):
        raise NotIncrementalError("two of its tables go by one name. Give each an alias")
    scope = _Scope(inputs, {name: columns for _, name, columns in found}, select.expressions)
    for join in select.args.get("joins") or []:
        scope.note_shared([column.name for column in join.args.get("using") or []])
        if on := join.args.get("on"):
            join.set("on", scope.qualified(on))
    outputs = [scope.qualified(item.unalias()) for item in select.expressions]
    keys = list(dict.fromkeys(_keys(select, scope, outputs)))
    where = scope.qualified(select.args["where"].this) if select.args.get("where") else exp.true()
    having = scope.qualified(select.args["having"].this, with_aliases=True) if select.args.get("having") else exp.true()

    measures: list[Measure] = []

    def over_totals(node: exp.Expr) -> exp.Expr:
        if node in keys:
            return exp.column(key(keys.index(node)))
        if isinstance(node, exp.AggFunc | exp.Filter):
            if (one := _measure(node)) not in measures:
                measures.append(one)
            return exp.column(measure(measures.index(one)))
        if isinstance(node, exp.Column):
            raise NotIncrementalError(f"it uses {node.name} other than as it groups by it")
        return node

    *finished, kept = (_text(one.transform(over_totals)) for one in [*outputs, having])
    if not keys and not measures:
        raise NotIncrementalError("it neither groups nor aggregates")
    understood = select.copy()
    if keys:
        understood.set("group", exp.Group(expressions=[one.copy() for one in keys]))
    links, texts = list(_links(select, scope, where)), list(map(_text, keys))
    return Grouped(inputs, scope.read, links, texts, measures, _text(where), finished, kept, _text(understood), select)


class _Scope:
    """Finds the table of each column, as Spark does, and notes which are read."""

    def __init__(self, inputs: list[Input], columns: Mapping[str, Collection[str]], items: Sequence[exp.Expr]) -> None:
        self._inputs = inputs
        self._columns = {table: {name.lower(): name for name in names} for table, names in columns.items()}
        self._aliases = {item.alias.lower(): item.unalias() for item in items if item.alias}
        self.read: dict[str, set[str]] = {table: set() for table in columns}

    def note_shared(self, names: Sequence[str]) -> None:
        for table, columns in self._columns.items():
            self.read[table].update(columns[name.lower()] for name in names if name.lower() in columns)

    def is_alias(self, node: exp.Expr) -> bool:
        return isinstance(node, exp.Column) and not node.table and node.name.lower() in self._aliases

    def qualified(self, expression: exp.Expr, with_aliases: bool = False) -> exp.Expr:
        def replace(node: exp.Expr) -> exp.Expr:
            if not isinstance(node, exp.Column):
                return node
            found = self.column(node)
            if with_aliases and self.is_alias(node) and not (found and node.find_ancestor(exp.AggFunc, exp.Filter)):
                aliased = self.qualified(self._aliases[node.name.lower()])
                if found and found != aliased:
                    raise NotIncrementalError(f"{node.name} names both a column and a result")
                return exp.paren(aliased) if isinstance(aliased, exp.Binary | exp.Unary | exp.Predicate) else aliased
            if found is None:
                raise NotIncrementalError(f"{_text(node)} is not a column of its tables")
            return found

        return expression.transform(replace)

    def aliased(self, node: exp.Expr) -> exp.Expr:
        return self.qualified(self._aliases[node.name.lower()])

    def column(self, node: exp.Column) -> exp.Expr | None:
        first, *rest = (part.name.lower() for part in node.parts)
        named = [(one, rest) for one in self._inputs if rest and one.alias == first]
        for one, (name, *members) in [*named, *((one, [first, *rest]) for one in self._inputs)]:
            if name in self._columns[one.table]:
                self.read[one.table].add(self._columns[one.table][name])
                return exp.column(name, one.alias, fields=list(members), quoted=True)
        return None


def _plain_select(select_sql: str) -> exp.Select:
    select = as_written(select_sql)
    if not isinstance(select, exp.Select) or len(list(select.find_all(exp.Query))) > 1:
        raise NotIncrementalError("it has a subquery or a union")
    if select.find(exp.Window):
        raise NotIncrementalError("it has a window")
    if other := [clause for clause, value in select.args.items() if value and clause not in CLAUSES]:
        raise NotIncrementalError(f"it has {other[0].strip('_').upper()}")
    for node in select.walk():
        is_star = isinstance(node, exp.Star) and not isinstance(node.parent, exp.Count)
        if is_star or isinstance(node, exp.Collate | exp.CollateColumnConstraint | exp.Lambda):
            raise NotIncrementalError(f"it uses {_text(node)}")
        if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Func):
            raise NotIncrementalError(f"it calls {_text(node)}, which is not one of Spark's own functions")
    return select


def _tables(select: exp.Select) -> list[exp.Table]:
    joins = select.args.get("joins") or []
    if any(join.side not in ("", "LEFT") or join.kind in ("SEMI", "ANTI") or join.method for join in joins):
        raise NotIncrementalError("it has a join that is neither inner nor left")
    tables = [clause.this for clause in [select.args.get("from_"), *joins] if clause]
    for table in tables:
        has_more = any(value for part, value in table.args.items() if part not in ("this", "db", "catalog", "alias"))
        if has_more or not isinstance(table.this, exp.Identifier) or table.alias_column_names:
            raise NotIncrementalError(f"it reads {_text(table)}, which is not a plain table")
    if not tables:
        raise NotIncrementalError("it reads no table")
    return tables


def _links(select: exp.Select, scope: _Scope, where: exp.Expr) -> Iterator[Link]:
    """Yield the equalities of columns that a row must meet. Those of a left join hold only for its optional side."""
    conditions: list[tuple[exp.Expr, str | None]] = [(where, None)]
    for join in select.args.get("joins") or []:
        alias, shared = join.this.alias_or_name.lower(), [one.name.lower() for one in join.args.get("using") or []]
        using = [exp.EQ(this=scope.column(exp.column(name)), expression=exp.column(name, alias)) for name in shared]
        conditions += [(one, alias if join.side else None) for one in [join.args.get("on"), *using] if one]
    for condition, only in conditions:
        bare = condition.unnest()
        for part in bare.flatten() if isinstance(bare, exp.And) else [bare]:
            if isinstance(part, exp.EQ) and isinstance(part.left, exp.Column) and isinstance(part.right, exp.Column):
                pairs = (part.left, part.right), (part.right, part.left)
                yield from (Link(a.table, a.name, b.table, b.name) for a, b in pairs if only in (None, b.table))


def _keys(select: exp.Select, scope: _Scope, outputs: list[exp.Expr]) -> list[exp.Expr]:
    group = select.args.get("group")
    if not group:
        return []
    if group.find(*GROUPINGS) or any(value for part, value in group.args.items() if part not in ("expressions", "all")):
        raise NotIncrementalError("it has grouping sets")
    if group.args.get("all"):
        return [one for one in outputs if not one.find(exp.AggFunc)]
    keys = []
    for item in group.expressions:
        if item.is_int and 0 < item.to_py() <= len(outputs):
            keys.append(outputs[item.to_py() - 1])
        elif scope.is_alias(item) and not scope.column(item):
            keys.append(scope.aliased(item))
        else:
            keys.append(scope.qualified(item))
    return keys


def _measure(node: exp.Expr) -> Measure:
    call, conditions = node, []
    if isinstance(node, exp.Filter):
        call, conditions = node.this, [_text(node.expression.this)]
    is_plain = isinstance(call, exp.Count | exp.CountIf | exp.Sum | exp.Avg) and not call.expressions
    if not is_plain or call.this is None or isinstance(call.this, exp.Distinct):
        return Measure(_text(node), None, "")
    argument = "1" if isinstance(call.this, exp.Star) else _text(call.this)
    if isinstance(call, exp.CountIf):
        argument, conditions = "1", [*conditions, argument]
    if conditions:
        argument = f"IF({sql.all_of(conditions)}, {argument}, NULL)"
    return Measure(_text(node), "count" if isinstance(call, exp.CountIf) else call.key, argument)


def _text(node: exp.Expr) -> str:
    return node.sql(dialect("spark"), comments=False)


def as_written(query: str) -> exp.Expr:
    """Return the query's tree. sqlglot would respell functions and typed literals, so they are hidden from it."""
    try:
        tokens = sqlglot.tokenize(query, dialect("spark"))
        _check_repeatable(tokens)
        pieces, literals, end = [], list[str](), 0
        for start, stop, is_call in _hidden(query, tokens):
            if start >= end:
                hidden = f"{CALL}{query[start:stop].lower()}" if is_call else f"{LITERAL}({len(literals)})"
                pieces += [query[end:start], hidden]
                literals.append(query[start:stop])
                end = stop
        tree = sqlglot.parse_one("".join([*pieces, query[end:]]), dialect=dialect("spark"))
    except sqlglot.errors.SqlglotError:
        raise NotIncrementalError("only Spark can parse its query") from None
    for node in list(tree.walk()):
        if node.key.startswith(("current", "localtime", "session")):
            raise NotIncrementalError(f"it uses {node.sql(dialect('spark'))}, which changes by itself")
        if isinstance(node, exp.Anonymous) and node.name == LITERAL:
            node.replace(exp.Var(this=literals[int(node.expressions[0].name)]))
        elif isinstance(node, exp.Anonymous):
            node.set("this", node.name.removeprefix(CALL))
        elif isinstance(node, exp.Not) and isinstance(node.this, exp.Is) and isinstance(node.this.right, exp.Null):
            node.this.set("expression", exp.Var(this="NOT NULL"))
            node.replace(node.this)
    return tree


def _check_repeatable(tokens: list[Token]) -> None:
    for word in tokens:
        if word.token_type == TokenType.STRING and MOVING_DATES.match(word.text):
            raise NotIncrementalError(f"it uses '{word.text}', which as a date changes by itself")
    for word, following in pairwise(tokens):
        is_name = word.token_type == TokenType.IDENTIFIER or re.search(r"\w", word.text)
        is_known = FUNCTIONS.fullmatch(word.text) or SYNTAX.fullmatch(word.text)
        if is_name and following.token_type == TokenType.L_PAREN and not is_known:
            raise NotIncrementalError(f"it calls {word.text}, which is not known to depend on its input alone")


def _hidden(query: str, tokens: list[Token]) -> Iterator[tuple[int, int, bool]]:
    """Yield where each function's name and each typed literal starts and stops, and whether it is a function."""
    for index, word in enumerate(tokens):
        is_call = index + 1 < len(tokens) and tokens[index + 1].token_type == TokenType.L_PAREN
        if is_call and FUNCTIONS.fullmatch(query[word.start : word.end + 1]):
            yield word.start, word.end + 1, True
        elif literal := TYPED_LITERAL.match(query, word.start):
            yield word.start, literal.end(), False
