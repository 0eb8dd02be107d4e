"""Read the meters at fixed moments, where a terminal's clock might miss them."""

from contextlib import contextmanager
from unittest import mock

from lakehouse import meters


@contextmanager
def readings():
    """Yield a list of what each meter showed just before a step, or its end."""
    lines = []

    def read_before(method):
        def reading(meter, *arguments):
            lines.append(str(meter))
            return method(meter, *arguments)

        return reading

    methods = {name: read_before(getattr(meters.Meter, name)) for name in ("reach", "close")}
    with mock.patch.multiple(meters.Meter, **methods), meters.shown():
        yield lines
