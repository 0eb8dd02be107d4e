"""Write what a job needs: its script, a wheel of this package, and the wheel's requirements. No network is used."""

import base64
import hashlib
import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lakehouse.errors import LakehouseError

PACKAGE = Path(__file__).parents[1]
NOT_FOR_A_JOB = ("dagster", "pyspark")
"""What their names start with."""
# Spark's mapInArrow asks for pandas, which would have come with PySpark.
ONLY_FOR_A_JOB = ("dagster-pipes", "pandas")
DRIVERS = ("thrift",)
"""Taken along where they are installed."""
SCRIPT = '''\
"""Lakehouse as a job: spark-submit job.py --config PATH. `lakehouse bundle` wrote this file."""

import sys
from pathlib import Path

# A wheel beside this script need not be installed.
wheel = Path(sys.argv[0]).absolute().with_name("{wheel}")
if wheel.exists():
    sys.path.insert(0, str(wheel))

if __name__ == "__main__":
    from lakehouse.job.main import main

    main()
'''


def write(folder: Path) -> list[Path]:
    """Write the three files into the folder, and return them."""
    version, needs = metadata.version("lakehouse"), requirements()
    script, wheel = folder / "job.py", folder / f"lakehouse-{version}-py3-none-any.whl"
    listed = folder / "requirements.txt"
    folder.mkdir(parents=True, exist_ok=True)
    script.write_text(SCRIPT.format(wheel=wheel.name))
    _write_wheel(wheel, version, needs)
    listed.write_text("".join(f"{line}\n" for line in needs))
    return [script, wheel, listed]


def requirements() -> list[str]:
    """Return all that a job imports, pinned as it is installed here. A job installs it anew for every run."""
    wanted = [one for one in _needed(_declared(), "") if not canonicalize_name(one.name).startswith(NOT_FOR_A_JOB)]
    wanted += map(Requirement, [*ONLY_FOR_A_JOB, *filter(_is_installed, DRIVERS)])
    pins, seen = {}, set()
    while wanted:
        one = wanted.pop()
        name = canonicalize_name(one.name)
        if not _is_installed(name):
            raise LakehouseError(f"The job needs {name}, which is not installed here. Install it, and bundle again.")
        pins[name] = metadata.version(name)
        for extra in ("", *one.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                wanted += _needed(metadata.requires(name) or (), extra)
    return [f"{name}=={version}" for name, version in sorted(pins.items())]


def _declared() -> list[str]:
    """Return this package's requirements. In a checkout, the installed metadata may be older than the code."""
    file = PACKAGE.with_name("pyproject.toml")
    project = tomllib.loads(file.read_text()).get("project", {}) if file.exists() else {}
    if project.get("name") == "lakehouse" and "dependencies" in project:
        return list(project["dependencies"])
    return metadata.requires("lakehouse") or []


def _needed(lines: Iterable[str], extra: str) -> list[Requirement]:
    """Return those that hold on every platform. The others are left to the job's installer."""
    parsed = map(Requirement, lines)
    return [one for one in parsed if not one.marker or str(one.marker) == f'extra == "{extra}"']


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def _write_wheel(path: Path, version: str, needs: list[str]) -> None:
    sources = [file for file in sorted(PACKAGE.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    files = {file.relative_to(PACKAGE.parent).as_posix(): file.read_bytes() for file in sources}
    info = f"lakehouse-{version}.dist-info"
    about = ["Metadata-Version: 2.1", "Name: lakehouse", f"Version: {version}", "Requires-Python: >=3.11"]
    files[f"{info}/METADATA"] = _lines([*about, *(f"Requires-Dist: {line}" for line in needs)])
    files[f"{info}/WHEEL"] = _lines(
        ["Wheel-Version: 1.0", "Generator: lakehouse", "Root-Is-Purelib: true", "Tag: py3-none-any"]
    )
    recorded = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[f"{info}/RECORD"] = _lines([*recorded, f"{info}/RECORD,,"])
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # with no time, so that the same code gives the same bytes
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
