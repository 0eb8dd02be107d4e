"""Say how a table differs from the database's."""

import json
from collections import Counter

from lakehouse_tests.databases.comparable import comparable_row


def differences(expected, found, ignore_dropped_columns):
    """Yield a line for each way in which the Arrow table `found` differs from the `TableRows` that were expected."""
    if missing := [name for name in expected.columns if name not in found.column_names]:
        yield f"columns are missing: {missing}"
        return
    if not ignore_dropped_columns:
        for name in found.column_names:
            if name not in expected.columns and found[name].null_count < len(found):
                yield f"column {name} has values, but is not in the database"

    rows = [comparable_row(row, expected.json_columns) for row in found.select(expected.columns).to_pylist()]
    # A table without a key is a multiset of whole rows.
    width = len(expected.key or expected.columns)
    wanted_keys, found_keys = (Counter(json.dumps(row[:width]) for row in side) for side in (expected.rows, rows))
    if lacking := wanted_keys - found_keys:
        yield f"rows are missing: {', '.join(lacking.elements())}"
    if surplus := found_keys - wanted_keys:
        yield f"rows are not in the database: {', '.join(surplus.elements())}"

    by_key = {json.dumps(row[:width]): row for row in rows}
    pairs = [(key, row, by_key[key]) for row in expected.rows if (key := json.dumps(row[:width])) in by_key]
    for at, name in enumerate(expected.columns):
        if wrong := [(key, wanted[at], got[at]) for key, wanted, got in pairs if wanted[at] != got[at]]:
            key, wanted, got = wrong[0]
            yield f"{name} differs in {len(wrong)} rows; in {key} it is {got!r:.80}, and should be {wanted!r:.80}"
