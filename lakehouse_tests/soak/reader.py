"""Read the lake as an outsider, through PyIceberg, and compare it with the source."""

from collections import Counter

from lakehouse.pipeline.derived import reports
from lakehouse.pipeline.merging import progress
from lakehouse_tests.support.source import report_of

COLUMNS = ("product_id", "category", "quantity_available")


def rows(stored, columns, snapshot_id=None):
    scanned = stored.iceberg.scan(selected_fields=columns, snapshot_id=snapshot_id).to_arrow().select(list(columns))
    return sorted(tuple(row.values()) for row in scanned.to_pylist())


def check_moment(lake, source) -> bool:
    """Whatever moment we look at, the table is what some whole files add up to, and the report is of one snapshot."""
    report, table = lake.find("inventory_report"), lake.find("products")
    if not (table and (recorded := progress.recorded_in(table))):
        return False
    live = progress.of(table).live
    logged = rows(lake.table("products_raw_cdc"), ("_cdc_batch", "_cdc_file", "_cdc_line"))
    check_log(source, [place[1:] for place in logged], {file for _, file, _ in logged})
    expected = source.rows_after({file for batch, file, _ in logged if batch in live})
    assert rows(table, COLUMNS) == expected, f"snapshot {table.current_id}, after merge {recorded.id}, is not whole"
    if (of := reports.source_snapshot(report)) in table.snapshots:
        assert rows(report, tuple(report.columns)) == report_of(rows(table, COLUMNS, of)), "the report is not whole"
    return True


def check_log(source, places, files):
    expected = Counter((name, line + 1) for name in files for line in range(len(source.changes[name])))
    assert Counter(places) == expected, (
        f"the raw log lost {expected - Counter(places)}, repeats {Counter(places) - expected}"
    )


def check_end(lake, source):
    expected = sorted((key, *row) for key, row in source.rows.items())
    assert rows(lake.table("products"), COLUMNS) == expected, "the table differs from the source"
    check_log(source, rows(lake.table("products_raw_cdc"), ("_cdc_file", "_cdc_line")), source.files)
    report = lake.table("inventory_report")
    assert rows(report, tuple(report.columns)) == report_of(expected), "the report differs from the source"
    assert rows(lake.table("products_quarantine"), ("file", "line")) == [
        (name, 9) for name in sorted(source.with_bad_row)
    ]
