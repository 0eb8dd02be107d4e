"""Run a command in this process."""

from click.testing import CliRunner

from lakehouse.cli import lakehouse


def run(*arguments, status=0):
    result = CliRunner().invoke(lakehouse, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
