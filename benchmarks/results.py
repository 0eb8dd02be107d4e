"""Figures and their targets, as Markdown tables."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

OURS = "lakehouse"
RELATIONS = {"at least": operator.ge, "at most": operator.le, "over": operator.gt}


class Sample(NamedTuple):
    """One measurement. A figure is the median of those with the same workload and system."""

    workload: str
    value: float
    unit: str = "s"
    system: str = OURS

    def __str__(self) -> str:
        return f"{_number(self.value)} {self.unit}"


Figures = Mapping[tuple[str, str], Sample]


class Target(NamedTuple):
    """A bound on a figure, or on its ratio to another. A workload alone names Lakehouse's figure."""

    title: str
    relation: str
    bound: float
    figure: str | tuple[str, str]
    against: str | tuple[str, str] | None = None

    def row(self, figures: Figures) -> list[str]:
        names = [(name, OURS) if isinstance(name, str) else name for name in (self.figure, self.against) if name]
        found = [figures.get(name) for name in names]
        if not all(found):
            return [self.title, "", "", f"{self.relation} {self.bound:g}", "not measured"]
        value, unit = (found[0].value / found[1].value, "x") if self.against else (found[0].value, f" {found[0].unit}")
        verdict = "met" if RELATIONS[self.relation](value, self.bound) else "missed"
        basis = " / ".join(map(str, found)) if self.against else ""
        return [self.title, basis, _number(value) + unit, f"{self.relation} {self.bound:g}{unit}", verdict]


def figures_table(figures: Figures) -> str:
    workloads, systems = (dict.fromkeys(name[part] for name in figures) for part in (0, 1))
    rows = [[workload, *(str(figures.get((workload, system), "")) for system in systems)] for workload in workloads]
    return _markdown(["Workload", *systems], rows)


def targets_table(targets: Iterable[Target], figures: Figures) -> str:
    return _markdown(["Figure", "From", "Measured", "Target", "Result"], [target.row(figures) for target in targets])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
