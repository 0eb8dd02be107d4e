"""Run a bundle with spark-submit, in the runtime that AWS gives a job and with none of this environment."""

import email
import os
import zipfile
from pathlib import Path

from lakehouse_tests.job import runtime
from lakehouse_tests.support.environment import running, until


def environment(packages, home, **more):
    prefix = runtime.runtime()
    return {
        "PATH": os.environ["PATH"],
        **{name: os.environ[name] for name in ("JAVA_HOME",) if name in os.environ},
        "HOME": str(home),
        "SPARK_HOME": str(runtime.spark_home(prefix)),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": str(prefix / "bin" / "python"),
        "PYTHONPATH": os.pathsep.join(map(str, packages)),
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **more,
    }


def command(env, *arguments):
    quiet = ["--conf", "spark.ui.enabled=false", "--conf", "spark.driver.bindAddress=127.0.0.1"]
    return [f"{env['SPARK_HOME']}/bin/spark-submit", "--master", "local[2]", *quiet, *map(str, arguments)]


def as_glue_does(cloud, run, folder):
    """Fetch the script, install the wheel that the job's arguments name, and submit. Returns the exit status."""

    def fetch(url):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        cloud.client("s3").download_file(bucket, key, folder / Path(key).name)
        return folder / Path(key).name

    assert run.arguments["--datalake-formats"] == "iceberg"
    (folder / "script").mkdir(parents=True)
    script, wheel = fetch(run.script), fetch(run.arguments["--additional-python-modules"])
    script = script.rename(folder / "script" / script.name)
    runtime.install_wheel(wheel, folder / "installed")
    env = environment(
        [folder / "installed", runtime.installed(requirements_of(wheel))],
        folder,
        AWS_ACCESS_KEY_ID="JobRole",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=cloud.url,
    )
    submit = command(env, "--conf", run.arguments["--conf"], script, *run.argv)
    # `running` ends the JVM's children too. Its log is printed; the job's own lines are kept apart.
    with running(["bash", "-c", '"$@" > output', "-", *submit], env=env, cwd=folder) as process:
        until(lambda: process.poll() is not None or run.stopping.is_set(), 600)
    run.log = (folder / "output").read_text()
    return process.returncode


def requirements_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/METADATA")]
        return email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
