"""The manual's examples, for tests to run."""

import re
from pathlib import Path


def examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)
