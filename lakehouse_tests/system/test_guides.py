"""The guides, followed in order as a reader would."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import yaml
from click.testing import CliRunner

from lakehouse.cli import lakehouse
from lakehouse.config.database import overlaid
from lakehouse_tests.support.manual import GUIDES, blocks, exchanges


def plain(lines):
    """Without a table's rule and padding."""
    return [" ".join(line.split()) for line in lines if line.strip("─ ")]


def matches(printed, shown):
    """In what is shown, … stands for any text. On a line of its own, it stands for any lines."""
    lines = [re.escape(line).replace("…", ".*") for line in plain(shown)]
    pattern = "".join(r"(.*\n)*" if line == ".*" else rf"{line}\n" for line in lines)
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in plain(printed.splitlines())))


def run(command):
    """Its exit status and what it printed. Ours run in this process, so that they share a JVM."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "cd":
        os.chdir(*arguments)
        return 0, ""
    if program == "lakehouse":
        result = CliRunner().invoke(lakehouse, arguments, catch_exceptions=False)
        return result.exit_code, result.output
    return subprocess.getstatusoutput(command)


def test_the_guides_show_what_their_commands_print(jvm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, commands_run, differences = Path("lakehouse.yaml"), set(), []
    for language, text in [block for guide in GUIDES for block in blocks(guide)]:
        if language == "yaml":
            config.write_text(yaml.safe_dump(overlaid(yaml.safe_load(config.read_text()), yaml.safe_load(text))))
            continue
        assert language == "console"
        for command, shown in exchanges(text):
            status, printed = run(command)
            promised = int(command.partition("# exits with ")[2] or 0)
            if status != promised or not matches(printed, shown):
                differences.append(f"$ {command}\n{printed}(exit status {status})")
            commands_run.add(command.split()[1])
    assert not differences, "\n".join(differences)
    assert commands_run >= {"init", "sync", "replay", "rollback", "audit", "doctor"}
