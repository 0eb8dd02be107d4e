"""Work out a table's next definition from its last one and new evidence. Nothing here reads or writes anything."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from lakehouse.columns.column_names import column_name, find_column, signed_name
from lakehouse.columns.column_types import common, parse, spell, widens
from lakehouse.config import Table
from lakehouse.config.base import with_environment
from lakehouse.errors import ConfigError
from lakehouse.model import rewrites
from lakehouse.model.definition import SET_ASIDE, Definition, FoundAt, LoggedColumn, Privacy, Rules, SourceType
from lakehouse.model.evidence import Evidence, Files, FileSchema
from lakehouse.model.rewrites import PossibleRewrite

MAX_NAMED_SETS = 50


def evolve_schema(previous: Definition, evidence: Evidence) -> tuple[Definition, list[PossibleRewrite]]:
    """Return the next definition, and each column whose stored values the source may have rewritten on the way.

    If the evidence brings nothing new, that is `previous` itself. Otherwise it has the next version. Raises ConfigError
    for an edit that is unclear.
    """
    table, files = evidence.table, evidence.files
    after = _with_files(previous, files) if files else _with_settings(previous, table)
    after = _without_lost_columns(after, evidence)
    after = _with_earlier_rows(previous, after, evidence)
    _require_one_column_each(after, table)
    _require_room_for_added_columns(after, table)
    # Compared as text, since the order of the columns counts.
    after = previous if after.model_dump_json() == previous.model_dump_json() else after.next_version()
    if table.database.is_live:  # it sees such changes in the source's catalog, and reads the rows again
        return after, []
    if files:
        return after, rewrites.in_files(previous, after, files)
    is_edited = after is not previous and evidence.next_batch > 1
    return after, rewrites.in_schema(previous, after, evidence.has_log_positions) if is_edited else []


def privacy_of(table: Table, columns: Iterable[str]) -> Privacy:
    """Return the table's privacy settings, under the names that its columns have in the log."""
    known = list(columns)

    def logged_as(name: str) -> str:
        return find_column(table.renamed.get(name, name), known) or column_name(name)

    secret = with_environment(table.mask_key or "") if "hash" in table.mask.values() else ""
    masks = {logged_as(name): how for name, how in table.mask.items()}
    # A before-image holds the same values as its key column.
    masks |= {old: masks[new] for new, old in zip(table.key, table.source.previous_key, strict=False) if new in masks}
    return Privacy(
        exclude_columns=sorted(map(logged_as, table.exclude_columns)),
        mask=dict(sorted(masks.items())),
        # Slow on purpose, because it is stored where the secret must not be guessed from it.
        key_digest=hashlib.pbkdf2_hmac("sha256", secret.encode(), b"lakehouse", 2000).hex()[:8] if secret else None,
        where=table.where,
    )


def _with_settings(before: Definition, table: Table) -> Definition:
    before = _with_renames(before, table)
    hints, found_at = table.source_schema.types, None
    if table.database.is_live:  # what earlier files showed of their columns says nothing of the source now
        before = before.model_copy(update={"named": [], "latest": []})
    if table.declares_all_columns:
        gone = [name for name in before.declared if name not in table.columns]
        if gone and (added := [name for name in table.columns if name not in before.declared]):
            raise ConfigError(
                f"{table.name}: `{gone[0]}` is gone and `{added[0]}` is new. If it was renamed, add "
                f"`renamed: {{{gone[0]}: {added[0]}}}`. If not, make one of the two changes and sync before the other."
            )
    else:
        was_said = (name for name, column in before.columns.items() if column.hinted or table.database.is_live)
        gone = [name for name in was_said if hints and name not in hints]
        found_at = FoundAt(
            database=table.database.name,
            source_name=table.id.source_name,
            folder=table.folder,
            format=table.source.format,
        )
    columns = _columns_with_settings(before.columns, table)
    layouts = dict.fromkeys(tuple(layout) for layout in (table.known_columns, *before.layouts) if layout)
    rules = Rules(
        sequence_by=table.sequence_by,
        previous_key=table.source.previous_key,
        keep_when_null=table.keep_when_null,
        full_loads=table.source.full_loads,
        soft_delete=table.soft_delete,
        synced_at=table.synced_at,
    )
    given_up = {before.rules.soft_delete, before.rules.synced_at} - set(columns)
    dropped = {*before.dropped, *filter(None, given_up)} - {rules.soft_delete, rules.synced_at}
    # Only a change of the schema brings a database's column back, since the one that has it may be out of date.
    wanted = {*table.columns, *(name for name in hints if not (name in before.columns and before.columns[name].hinted))}
    return before.model_copy(
        update={
            "key": table.key,
            "declared": table.columns,
            "layouts": [list(layout) for layout in layouts],
            "log_only": sorted({*before.log_only, *table.log_only_columns} - set(table.known_columns)),
            "dropped": sorted(dropped - wanted),
            "unwanted": sorted({*before.unwanted, *gone} - set(table.known_columns)),
            "columns": columns,
            "rules": rules,
            "found_at": found_at,
            "privacy": privacy_of(table, columns),
        }
    )


def _with_renames(before: Definition, table: Table) -> Definition:
    """Return the definition with the configuration's new names in place of the old ones."""

    def current(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(table.renamed.get(name, name) for name in names))

    columns: dict[str, LoggedColumn] = {}
    for name, column in before.columns.items():
        new = table.renamed.get(name, name)
        if other := columns.get(new):  # both names have arrived, and become one column
            kept = other if other.declared else column
            column = kept.model_copy(update={"type": spell(common(parse(other.type), parse(column.type)))})
        columns[new] = column
    former = {}
    for stored_as, owner in before.former.items():
        found = SET_ASIDE.fullmatch(stored_as)
        is_undone = found and found["why"] == "joined" and found["name"] in table.columns
        former[stored_as] = found["name"] if found and is_undone else table.renamed.get(owner, owner)
    renamed = {old: table.renamed.get(new, new) for old, new in before.renamed.items()} | table.renamed
    return before.model_copy(
        update={
            "key": current(before.key),
            "declared": {table.renamed.get(name, name): kind for name, kind in before.declared.items()},
            "layouts": list(map(current, before.layouts)),
            "log_only": current(before.log_only),
            # A dropped column that is joined to another does not take that one with it.
            "dropped": current(name for name in before.dropped if table.renamed.get(name) not in before.columns),
            "unwanted": current(name for name in before.unwanted if table.renamed.get(name) not in before.columns),
            "named": list(map(current, before.named)),
            "latest": current(before.latest),
            "earliest": before.earliest and (before.earliest[0], tuple(current(before.earliest[1]))),
            "columns": columns,
            "former": former,
            "renamed": {old: new for old, new in renamed.items() if old not in {*table.columns, *columns}},
        }
    )


def _columns_with_settings(before: Mapping[str, LoggedColumn], table: Table) -> dict[str, LoggedColumn]:
    declared, schema = table.columns | table.log_only_columns, table.source_schema
    names = dict.fromkeys([*schema.types, *declared, *before])
    masked = privacy_of(table, names).mask
    columns = {}
    for name in names:
        said, hinted = declared.get(name), schema.types.get(name)
        known = before.get(name) or LoggedColumn(type=said or hinted or "string")
        changes: dict[str, object] = {
            "type": spell(_type_with(known, said, hinted)),
            "declared": said,
            "hinted": hinted,
        }
        if name in schema.defaults and known.default is None and name not in masked:
            changes["default"] = schema.defaults[name]
        elif name in schema.all_defaults and not (known.hinted or known.unknown_default):
            changes["unknown_default"] = (
                f"`{name}` was added to the source with a default, and no change says which rows got it"
            )
        if hinted and not said:
            changes["stated"] = known.stated or hinted  # so that files which say otherwise change the type
        if hinted:
            changes["signed"] = known.signed or _signed([schema.source_names.get(name, "")])
            more = schema.labels.get(name), schema.encodings.get(name), schema.definitions.get(name)
            changes["in_schema"] = SourceType(type=hinted, labels=more[0], encoding=more[1], spelling=more[2])
        columns[name] = known.model_copy(update=changes)
    return columns


def _type_with(known: LoggedColumn, declared: str | None, hinted: str | None) -> pa.DataType:
    """Return the column's type, given what the settings and the source's schema now say."""
    kind = parse(known.type)
    if declared and declared != known.declared:
        # Files may have widened a column beyond its declaration. Only an edit that narrows it takes that back.
        is_narrowed = known.declared and not widens(parse(known.declared), parse(declared))
        return kind if widens(parse(declared), kind) and not is_narrowed else parse(declared)
    if hinted and hinted != known.hinted and not declared:
        is_guess = not (known.hinted or known.stated)  # no schema of any kind had given it a type
        return parse(hinted) if is_guess and not widens(parse(hinted), kind) else common(kind, parse(hinted))
    return kind


def _with_files(before: Definition, files: Files) -> Definition:
    in_order, columns = files.in_order, dict(before.columns)
    for name, read_as in files.read_as.items():
        known = columns.setdefault(name, LoggedColumn(type=read_as.type))
        if name not in before.privacy.unread:
            changes = _column_changes(name, known, files) | _as_the_newest_file_says(name, known, in_order, files)
            changes["default"] = None if name in before.privacy.hashed else known.default or read_as.default
            columns[name] = known.model_copy(update=changes)
    named = dict.fromkeys([*map(tuple, before.named), *(layout for file in files.schemas for layout in file.layouts)])
    earlier = [before.earliest] if before.earliest and not files.is_reload else []
    after = before.model_copy(
        update={
            "columns": columns,
            "named": list(map(list, named))[-MAX_NAMED_SETS:],
            # A dropped `soft_delete` or `synced_at` leaves its name to the source.
            "dropped": [name for name in before.dropped if name in before.columns or name not in columns],
            "has_upserts": before.has_upserts or any(file.has_upserts for file in files.schemas),
            "has_zero_dates": before.has_zero_dates or any(file.has_zero_dates for file in files.schemas),
            "earliest": min([*earlier, *(file.first for file in in_order)], default=None),
        }
    )
    newest = [(file.place, file.layouts[-1]) for file in in_order]
    # A new full load outdates every earlier file, although it sorts before them.
    since, latest = max(newest if files.is_reload and newest else [(before.latest_since, ()), *newest])
    if latest and (files.is_reload or list(latest) != before.latest):
        return after.model_copy(update={"latest": list(latest), "latest_since": since})
    return after


def _column_changes(name: str, known: LoggedColumn, files: Files) -> dict[str, object]:
    read_as, seen = files.read_as[name], [file.columns[name] for file in files.schemas if name in file.columns]
    in_changes = (name in layout for file in files.schemas if not file.has_snapshot_rows for layout in file.layouts)
    kinds = parse(known.type), parse(read_as.type)
    return {
        # A racing run may have changed the type since these files were read, and must not be undone.
        "type": spell(kinds[0] if kinds[0] == kinds[1] else common(*kinds)),
        "stated": read_as.stated,
        "encoding": read_as.encoding,
        "unknown_default": known.unknown_default or read_as.unknown_default,
        "longest": max([known.longest, *(column.longest for column in seen)]),
        "is_in_changes": known.is_in_changes or any(in_changes),
        "signed": known.signed or _signed(dict.fromkeys(column.source_name for column in seen)),
    }


def _as_the_newest_file_says(
    name: str, known: LoggedColumn, in_order: Sequence[FileSchema], files: Files
) -> dict[str, object]:
    for file in reversed(in_order):
        if (column := file.columns.get(name)) and column.types:
            said = {"in_files": list(column.types)[-1], "is_required": column.is_required}
            is_new = said != {"in_files": known.in_files, "is_required": known.is_required}
            is_taken = files.is_reload or (is_new and file.place >= known.in_files_since)
            return said | {"in_files_since": file.place} if is_taken else {}
    return {}


def _signed(fields: Iterable[str]) -> str | None:
    return next((signed_name(field) for field in fields if signed_name(field) != column_name(field)), None)


def _without_lost_columns(definition: Definition, evidence: Evidence) -> Definition:
    """Drop a column that both the settings and the newest file lack, since either may be out of date or a slip.

    The events of a database's log speak for the source by themselves, and a column that they bring again comes back.
    With a `url`, one that its catalog has lost is dropped at once.
    """
    schema, gone = evidence.table.source_schema, set(definition.unwanted)
    if (evidence.has_rows or evidence.files) and not evidence.table.database.url:
        gone = gone - set(definition.latest) if definition.latest else set()
    if not evidence.table.declares_all_columns:
        if evidence.has_log_positions:
            # PostgreSQL logs no generated column. Without a schema, any that only a snapshot had may be one.
            unlogged = (name for name, column in definition.columns.items() if not column.is_in_changes)
            gone |= set(definition.vanished) - set(schema.generated if schema.types else unlogged)
        returned = set(definition.latest)
        if evidence.table.database.url and schema.types:
            returned &= schema.types.keys()
        dropped = [name for name in definition.dropped if name not in returned]
        definition = definition.model_copy(update={"dropped": dropped})
    return definition.dropping(gone)


def _with_earlier_rows(before: Definition, after: Definition, evidence: Evidence) -> Definition:
    """Mark the columns whose earlier rows must be read anew: one with a new default, and one that has come back."""
    before = before if evidence.files else _with_renames(before, evidence.table)
    returned = {*before.dropped, *before.log_only} - {*after.dropped, *after.log_only}
    columns = dict(after.columns)
    for name, column in columns.items():
        known = before.columns.get(name)
        if column.default is not None and not (known and known.default is not None) and evidence.next_batch > 1:
            columns[name] = column = column.model_copy(update={"default_before": evidence.next_batch})
        if known and name in returned:
            columns[name] = column.model_copy(update={"restored": column.restored + 1})
    return after.model_copy(update={"columns": columns})


def _require_one_column_each(definition: Definition, table: Table) -> None:
    """`discount %` is stored as `discount` only until the source has both. Its earlier values must move with it."""
    for name, column in definition.columns.items():
        successor = definition.columns.get(column.signed or "")
        if successor and column.signed != name and successor.signed == column.signed:
            raise ConfigError(
                f"{table.name}: two of the source's columns now differ only in a sign, so the one that is stored as "
                f"`{name}` must become `{column.signed}`. Add `renamed: {{{name}: {column.signed}}}`, and sync. "
                f"Then remove that setting, and run `lakehouse replay {table.name}`."
            )


def _require_room_for_added_columns(definition: Definition, table: Table) -> None:
    """Refuse a `soft_delete` or `synced_at` that would overwrite one of the source's columns."""
    theirs = {name.lower() for name in definition.logged_types}
    for setting, name in (("soft_delete", table.soft_delete), ("synced_at", table.synced_at)):
        if name and name.lower() in theirs:
            raise ConfigError(
                f"{table.name}: `{setting}` names `{name}`, and the source has a column of that name, whose values "
                f"would be lost. Give `{setting}` another name, such as `_{name}`."
            )
