"""Run a command with every `lakehouse` in it sent to one Spark Connect server: python -m ...over_connect COMMAND..."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lakehouse.iceberg.spark import server
from lakehouse_tests.support.environment import until
from lakehouse_tests.support.project import Project

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        config = Project(Path(folder), spark={"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}).config
        with server.kept_warm(config):
            remote = until(lambda: server.address(config))
            # Without Java, a command that tried to start its own JVM would fail.
            status = subprocess.call(
                sys.argv[1:], env=os.environ | {"LAKEHOUSE_SPARK_REMOTE": remote, "JAVA_HOME": folder}
            )
    sys.exit(status)
