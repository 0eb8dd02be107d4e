"""What a check found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool
    description: str
    """For a failure, this says what to do next."""
    figures: dict[str, int | float] = field(default_factory=dict)
