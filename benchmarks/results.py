"""The figures as Markdown tables and a chart."""

from benchmarks.systems import SYSTEMS

CHARTED = ["load", "1k", "100k", "1k-category", "100k-category", "freshness"]
FASTER_THAN_RECIPE = {"1k": 4, "100k": 4, "1k-category": 6, "100k-category": 6, "load": 1.3, "freshness": 3}
NO_SLOWER_THAN = {
    ("1k", "1k-tenth"): 2,
    ("batch-200", "batch-5"): 1.5,
    ("query-after-200", "query-compacted"): 2,
    ("empty-sync-many-files", "empty-sync-new"): 2,
    ("idle-tick-many-tables", "idle-tick-few-tables"): 2,
}
UNDER_SECONDS = {"sensor-tick-many-files": 10, "definitions-many-tables": 10, "sweep-tick-many-tables": 60}
YES_NO = {True: "yes", False: "no"}


def _markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table(figures):
    def cell(entry):
        if not entry or entry["seconds"] is None:
            return "did not finish" if entry else ""
        return f"{entry['seconds']:.2f} s" + (
            f", {entry['bytes_written'] / 1e6:.1f} MB" if entry["bytes_written"] else ""
        )

    workloads = dict.fromkeys(workload for workload, _ in figures)
    return _markdown(
        ["Workload", *SYSTEMS], [[f"`{w}`", *(cell(figures.get((w, s))) for s in SYSTEMS)] for w in workloads]
    )


def targets(figures):
    rows = []

    def ratio(title, above, below, bound, at_least, figure="seconds"):
        if above in figures and below in figures:
            value = figures[above][figure] / figures[below][figure]
            met = value >= bound if at_least else value <= bound
            rows.append([title, f"{'at least' if at_least else 'at most'} {bound}x", f"{value:.2f}x", YES_NO[met]])

    for workload, bound in FASTER_THAN_RECIPE.items():
        ratio(f"`{workload}`: faster than the recipe", (workload, "recipe"), (workload, "lakehouse"), bound, True)
    ratio("`1k`: fewer bytes than the recipe", ("1k", "recipe"), ("1k", "lakehouse"), 100, True, "bytes_written")
    for (slow, quick), bound in NO_SLOWER_THAN.items():
        ratio(f"`{slow}` against `{quick}`", (slow, "lakehouse"), (quick, "lakehouse"), bound, False)
    for workload, bound in UNDER_SECONDS.items():
        if entry := figures.get((workload, "lakehouse")):
            seconds = entry["seconds"]
            rows.append([f"`{workload}`", f"under {bound} s", f"{seconds:.2f} s", YES_NO[seconds < bound]])
    return _markdown(["Figure", "Target", "Measured", "Met"], rows)


def chart(figures, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, system in enumerate(SYSTEMS):
        seconds = [figures.get((workload, system), {}).get("seconds") for workload in CHARTED]
        shown = [(place + (offset - 1.5) / 5, value) for place, value in enumerate(seconds) if value]
        if shown:
            axes.bar_label(axes.bar(*zip(*shown, strict=True), width=0.2, label=system), fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(CHARTED)), CHARTED)
    axes.set_ylabel("seconds (lower is better)")
    axes.legend()
    figure.savefig(path, dpi=110)
