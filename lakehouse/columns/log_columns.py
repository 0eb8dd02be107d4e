"""Our own columns: the raw log's, by who gives them, and those of quarantine and history. See docs/storage.md.

Code spells these names out, in SQL and in Python alike, so that one search finds every use. Any other name that starts
with `_cdc_` is a history's, or lasts only for one query, since no source's column may have that prefix.
"""

import pyarrow as pa

from lakehouse.columns.column_types import TIMESTAMP

# A format's reader gives these for each change. Only the op and the line are always there.
CHANGE_FIELDS = {
    "_cdc_op": pa.string(),  # I, U, D or T (truncate). An erase leaves E, or B: blanked columns, or a keyless row.
    "_cdc_line": pa.int64(),  # where the record starts, from 1; in Avro and Parquet, its number
    "_cdc_position": pa.string(),  # the place in the source's log, as text that sorts
    "_cdc_committed_at": TIMESTAMP,
    "_cdc_unchanged": pa.string(),  # a JSON array of the columns that keep their previous value, and are null here
    "_cdc_snapshot": pa.string(),  # first, true, last or incremental; `start` on the truncate that precedes one
    "_cdc_transaction": pa.string(),  # the id that the source's transaction topic has for it
    "_cdc_transaction_order": pa.int64(),  # the change's number among those of its transaction, in all tables
    "_cdc_table": pa.string(),  # the source's table, or partition, that the event names
}
# It gives these for a bad row, which goes to quarantine. They are never logged.
FAULT_FIELDS = {
    "_cdc_fault": pa.string(),  # why the row cannot be taken, and the cure
    "_cdc_raw": pa.string(),  # its text
    "_cdc_layout": pa.string(),  # how to read its text again, where that can be done
}
# The source says where each delivery stands. These are the fields of `Delivery`, which explains them, in its order.
DELIVERY_FIELDS = {
    "_cdc_order": pa.string(),
    "_cdc_stream": pa.string(),
    "_cdc_offset": pa.int64(),
    "_cdc_last_offset": pa.int64(),
    "_cdc_epoch": pa.string(),
    "_cdc_series": pa.string(),
    "_cdc_kind": pa.string(),
    "_cdc_written_at": TIMESTAMP,
    "_cdc_is_late": pa.bool_(),
}
# These are the same for all the changes of one delivery.
FILE_FIELDS = {
    "_cdc_file": pa.string(),  # its name
    "_cdc_digest": pa.string(),  # the identity of its content
    "_cdc_load": pa.bool_(),  # whether it is a full load
    **DELIVERY_FIELDS,
}
# The commit that takes a batch adds these.
BATCH_FIELDS = {
    "_cdc_batch": pa.int64(),
    "_cdc_generation": pa.int64(),  # the batch of the latest reload
    "_cdc_ingested_at": TIMESTAMP,
    "_cdc_day": pa.date32(),
}
# An erase sets these on the changes that it alters.
ERASE_FIELDS = {
    "_cdc_blanked": pa.bool_(),  # whether a reload must blank the change again
    "_cdc_columns": pa.string(),  # a JSON array of the columns that it has blanked
    "_cdc_erased_op": pa.string(),  # the op that the change had before
}
LOG_COLUMNS = CHANGE_FIELDS | FILE_FIELDS | BATCH_FIELDS | ERASE_FIELDS


QUARANTINE_COLUMNS = {
    "file": pa.string(),
    "line": pa.int64(),
    "raw": pa.string(),
    "reason": pa.string(),
    "key": pa.string(),
    "layout": pa.string(),
    "quarantined_at": TIMESTAMP,
    "batch": pa.int64(),
    "position": pa.string(),
}
HISTORY_COLUMNS = {"_cdc_valid_from": TIMESTAMP, "_cdc_valid_to": TIMESTAMP, "_cdc_is_current": pa.bool_()}

IS_SHUT = "(_cdc_op = 'E' OR _cdc_op = 'B' AND _cdc_columns IS NOT NULL)"  # erased, or with blanked columns
FILE_AND_LINE = "_cdc_file || ', line ' || _cdc_line"
