"""The package as a stranger gets it, and the README as they follow it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lakehouse_tests.support.environment import free_port

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv"]


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_passes_the_demo_in_an_empty_folder_with_an_empty_jar_cache(tmp_path, origin):
    clone, empty, environment = tmp_path / "clone", tmp_path / "empty", tmp_path / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    requirement = f"lakehouse @ git+{clone.as_uri()}"
    if origin == "wheel":
        subprocess.run([*UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, clone], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*UV, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    subprocess.run(
        [*UV, "pip", "install", "--quiet", "--python", environment, "-c", ROOT / "constraints.txt", requirement],
        check=True,
    )
    shutil.rmtree(clone)
    empty.mkdir()
    variables = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
    }
    variables["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1"  # starts sooner
    del variables["PYSPARK_PYTHON"]

    def shell(script):
        done = subprocess.run(
            ["bash", "-ec", script], cwd=empty, env=variables, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    output = shell("lakehouse demo")
    assert (
        "Downloading org.apache.iceberg" in output and "4.77159" in output and not re.search("WARN|Traceback", output)
    )
    if origin == "wheel":
        blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())
        (commands,) = [block for block in blocks if "lakehouse init shop" in block]
        assert re.search(r"Furniture +3 +105", shell(commands))
        assert shell(
            "cd shop; lakehouse dev --no-warm --port $PORT & trap 'kill $!; wait' EXIT; "
            "curl -sS --retry 400 --retry-delay 1 --retry-connrefused 127.0.0.1:$PORT/graphql "
            "-H 'Content-Type: application/json' "
            """-d '{"query": "{assetNodes {assetKey {path}}}"}'""".replace("$PORT", str(free_port()))
        ).count("inventory_report")
