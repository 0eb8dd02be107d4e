"""The figures as Markdown tables and a chart."""

from benchmarks.features import FEATURES
from benchmarks.latency import RELEASE
from benchmarks.systems import SYSTEMS

CHARTED = {"30-tables": "30 small tables", "load": "full load", "1k": "1,000 changes", "100k": "100,000 changes"}
FASTER_THAN_RECIPE = {"30-tables": 3, "load": 3.5, "1k": 10, "100k": 7, "1k-bucketed": 4, "100k-bucketed": 4}
SHARE_OF_RELEASE = {"cold-sync": 0.7, "cold-idle-sync": 0.3, "file-to-report": 0.4}
NO_SLOWER_THAN = {
    ("30-among-500", "30-tables"): 1.3,
    ("load-with-a-bad-row", "load-again"): 1.2,
    ("load-in-ten-syncs", "load-again"): 1.5,
    ("debezium-snapshot", "load-again"): 1,
    **{(f"1k-{name}", "1k-plain"): 2 for name in FEATURES if name != "plain"},
    **{(f"1k-{name}-long-log", f"1k-{name}"): 1.3 for name in FEATURES},
    ("1k-recent-tenfold", "1k-recent"): 1.5,
    ("1k-bucketed", "1k-bucketed-tenth"): 2,
    ("batch-200", "batch-5"): 1.5,
    ("query-after-200", "query-compacted"): 2,
    ("idle-sync-many-files", "idle-sync-one-file"): 2,
    ("idle-tick-many-tables", "idle-tick-few-tables"): 2,
}
UNDER_SECONDS = {"sensor-tick-many-files": 10, "definitions-many-tables": 10, "sweep-tick-many-tables": 60}
YES_NO = {True: "yes", False: "no"}
OURS = "lakehouse"


def _markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table(figures):
    def cell(sample):
        if not sample:
            return ""
        size = f"{sample.bytes_written / 1e6:.1f} MB" if sample.bytes_written else ""
        return ", ".join(filter(None, [f"{sample.seconds:.2f} s" if sample.seconds else "", size]))

    workloads, systems = dict.fromkeys(workload for workload, _ in figures), [*SYSTEMS, RELEASE]
    rows = [[f"`{workload}`", *(cell(figures.get((workload, system))) for system in systems)] for workload in workloads]
    return _markdown(["Workload", *systems], rows)


def ratios(figures):
    """Return each ratio beside the bound that it should keep, so that a run shows what has become slower."""
    rows = []

    def ratio(title, above, below, bound, at_least, figure="seconds"):
        if above in figures and below in figures:
            value = getattr(figures[above], figure) / getattr(figures[below], figure)
            met = value >= bound if at_least else value <= bound
            rows.append([title, f"{'at least' if at_least else 'at most'} {bound}x", f"{value:.2f}x", YES_NO[met]])

    for workload, bound in FASTER_THAN_RECIPE.items():
        ratio(f"`{workload}`: faster than the recipe", (workload, "recipe"), (workload, OURS), bound, True)
    ratio("`1k`: faster than delta-rs", ("1k", "delta-rs"), ("1k", OURS), 1, True)
    bucketed = ("1k-bucketed", "recipe"), ("1k-bucketed", OURS)
    ratio("`1k-bucketed`: fewer bytes than the recipe", *bucketed, 100, True, "bytes_written")
    ratio("A report: faster from changes", ("report-in-full", OURS), ("report-from-changes", OURS), 3, True)
    for workload, bound in SHARE_OF_RELEASE.items():
        ratio(f"`{workload}` against {RELEASE}", (workload, OURS), (workload, RELEASE), bound, False)
    for (slow, quick), bound in NO_SLOWER_THAN.items():
        ratio(f"`{slow}` against `{quick}`", (slow, OURS), (quick, OURS), bound, False)
    for workload, bound in UNDER_SECONDS.items():
        if sample := figures.get((workload, OURS)):
            rows.append(
                [f"`{workload}`", f"under {bound} s", f"{sample.seconds:.2f} s", YES_NO[sample.seconds < bound]]
            )
    if sample := figures.get(("largest-python-worker", OURS)):
        size = sample.bytes_written
        rows.append(["A Python worker's memory", "under 1 GB", f"{size / 1e9:.2f} GB", YES_NO[0 < size < 1e9]])
    return _markdown(["Figure", "Bound", "Measured", "Kept"], rows)


def chart(figures, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, system in enumerate(SYSTEMS):
        samples = [figures.get((workload, system)) for workload in CHARTED]
        shown = [(place + (offset - 1) / 4, sample.seconds) for place, sample in enumerate(samples) if sample]
        if shown:
            axes.bar_label(axes.bar(*zip(*shown, strict=True), width=0.25, label=system), fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(CHARTED)), list(CHARTED.values()))
    axes.set_ylabel("seconds (lower is better)")
    axes.legend()
    figure.savefig(path, dpi=110)
