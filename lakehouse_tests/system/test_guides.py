"""The guides, followed in order as a reader would."""

import re
import shlex
import subprocess
from pathlib import Path

import yaml
from click.testing import CliRunner

from lakehouse.cli import lakehouse
from lakehouse.config.database import overlaid
from lakehouse_tests.support.manual import blocks, exchanges

GUIDES = ["replicate.md", "add-a-report.md", "recover.md", "deploy.md"]


def as_pattern(shown):
    """Spaces may differ, and … stands for any text. On a line of its own, it stands for any lines."""
    lines = [re.escape(" ".join(line.split())).replace("…", ".*") for line in shown]
    return "".join(r"(.*\n)*" if line == ".*" else rf"{line}\n" for line in lines)


def printed_by(result):
    """Its lines, without a table's rule."""
    return "".join(" ".join(line.split()) + "\n" for line in result.output.splitlines() if line.strip("─ "))


def test_the_guides_show_what_their_commands_print(jvm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands_run = set()
    for language, text in [block for guide in GUIDES for block in blocks(guide)]:
        if language == "yaml":
            file = Path("lakehouse.yaml")
            file.write_text(yaml.safe_dump(overlaid(yaml.safe_load(file.read_text()), yaml.safe_load(text))))
            continue
        assert language == "console"
        for command, shown in exchanges(text):
            program, *arguments = shlex.split(command, comments=True)
            if program == "cd":
                monkeypatch.chdir(*arguments)
            elif program == "lakehouse":
                result = CliRunner().invoke(lakehouse, arguments, catch_exceptions=False)
                status = re.search(r"# exits with (\d)", command)
                assert result.exit_code == (int(status[1]) if status else 0), f"{command}\n{result.output}"
                assert re.fullmatch(as_pattern(shown), printed_by(result)), f"{command}\n{result.output}"
                commands_run.add(arguments[0])
            else:
                subprocess.run(command, shell=True, check=True)
    assert commands_run >= {"init", "sync", "replay", "rollback", "audit", "doctor"}
