"""The manual's examples, for tests to run."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
GUIDES = ["replicate.md", "add-a-report.md", "recover.md", "deploy.md"]  # each goes on from the one before


def blocks(page):
    """The language and the text of each code block, in order."""
    return re.findall(r"(?s)```(\w*)\n(.*?)```", (DOCS / page).read_text())


def examples(page, language):
    return [text for found, text in blocks(page) if found == language]


def example_with(page, text):
    """The page's one code block that has this text."""
    (found,) = [block for _, block in blocks(page) if text in block]
    return found


def exchanges(console):
    """Each command of a console block, with the lines that are shown after it."""
    return [
        (command, shown.splitlines()) for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", console)
    ]
