"""One form for a value, whether a database's driver or Spark returned it. It fits in JSON, and keeps types apart."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID


def comparable_row(row, json_columns):
    """Return the row's values, in order. MySQL spaces JSON differently in a query and in its log."""
    return [
        json.dumps(json.loads(value), sort_keys=True) if name in json_columns and value else comparable(value)
        for name, value in row.items()
    ]


def comparable(value):
    match value:
        case None | str():
            return value
        case int():
            return int(value)  # MySQL's booleans are integers
        case Decimal():
            # Whole ones equal integers, because an unsigned bigint needs a decimal.
            return int(value) if value == int(value) else {"decimal": f"{value:f}".rstrip("0")}
        case float():
            return {"float": repr(value)}
        case bytes() | memoryview():
            return {"bytes": value.hex()}
        case datetime():
            return {"timestamp": (value.astimezone(UTC) if value.tzinfo else value).isoformat()}
        case date():
            return {"date": value.isoformat()}
        case time():
            return value.isoformat().rstrip("0") if value.microsecond else value.isoformat()
        case UUID():
            return str(value)
        case list():
            return [comparable(element) for element in value]
    raise TypeError(f"no comparable form for {value!r}")
