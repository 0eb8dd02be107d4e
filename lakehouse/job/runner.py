"""Dagster's side of a `runner:`. Send it a task through Dagster Pipes, and bring back its log and results.

dagster-aws's clients drop a failed job's messages, write at the top of the bucket, and make every selected asset
compulsory, which a table without a known key cannot satisfy. So this module speaks Pipes' protocol itself.
"""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from dagster_pipes import PipesContextData, encode_param

from lakehouse.aws import clients
from lakehouse.aws.sdk import AwsError, aws_errors
from lakehouse.config import Config
from lakehouse.config.services import Runner
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.job import tasks
from lakehouse.pipeline.results import TableResult
from lakehouse.urls import bucket_and_key

POLL_SECONDS = 3.0
NEEDS_SPARK = (
    "This needs Spark, and with a `runner` Dagster starts none. If the catalog is one that only Spark can read, "
    "install its extra, choose another `catalog.type`, or remove `runner`."
)


class LakeWithoutSpark(Lake):
    """The warehouse as Dagster sees it when a job does the work."""

    @property
    def _session(self) -> NoReturn:
        raise LakehouseError(NEEDS_SPARK)


class Status(NamedTuple):
    state: str
    has_ended: bool
    reason: str | None


def run(lake: Lake, task: tasks.Task, run_id: str, log: logging.Logger) -> Iterator[TableResult]:
    """Run the task as one job, and yield its results. If the job is cut short, raise after those that came."""
    config, runner = lake.config, lake.config.runner
    assert runner
    if not lake.metadata.is_readable:
        raise LakehouseError(NEEDS_SPARK)  # now, and not once the job has run
    pipe = S3Pipe(config, f"{runner.bundle}/.lakehouse/runs/{run_id}-{uuid.uuid4().hex[:8]}")
    with pipe.sending(run_id, tasks.Request(task, tasks.fingerprint(config))) as arguments:
        kind = GlueRun if runner.type == "glue" else EmrServerlessRun
        job = kind(config, runner, {"--config": f"{runner.bundle}/lakehouse.yaml", **runner.arguments, **arguments})
        status, replies = _follow(job, pipe, log)
    for reply in map(tasks.decode_reply, replies):
        if isinstance(reply, tasks.Progress):
            yield reply.result
        elif reply.error:
            raise reply.error
        else:
            return
    raise LakehouseError(
        f"The {job.name} ended as {status.state} before its work was done: {status.reason or 'no reason was given'}. "
        "See its log on AWS. The next run goes on from what it committed."
    )


def _follow(job: "GlueRun | EmrServerlessRun", pipe: "S3Pipe", log: logging.Logger) -> tuple[Status, list[Any]]:
    """Pass the job's log on until it ends, and return its end and its replies. If this run ends first, stop the job."""
    replies = []
    try:
        log.info(f"Started {job.name}")
        while True:
            status = job.status()  # first, so that the last messages of a job that has ended are read
            for message in pipe.new_messages():
                if message["method"] == "log":
                    log.log(logging.getLevelNamesMapping()[message["params"]["level"]], message["params"]["message"])
                elif message["method"] == "report_custom_message":
                    replies.append(message["params"]["payload"])
            if status.has_ended:
                return status, replies
            time.sleep(POLL_SECONDS)
    except BaseException:
        try:
            job.stop()
            log.warning(f"Stopped {job.name}")
        except AwsError as error:
            log.error(f"{error} Stop it by hand.")
        raise


class S3Pipe:
    """One folder on S3 for a job's context and messages. They are deleted afterwards, since they may quote values."""

    def __init__(self, config: Config, folder: str) -> None:
        self._s3, self._folder = clients.client(config, "s3"), folder
        self._bucket, self._prefix = bucket_and_key(folder)
        self._chunks_read = 0

    @contextmanager
    def sending(self, run_id: str, request: tasks.Request) -> Iterator[dict[str, str]]:
        """Put the request there, and yield the arguments by which the job finds it and replies."""
        context = PipesContextData(
            asset_keys=None,
            code_version_by_asset_key=None,
            provenance_by_asset_key=None,
            partition_key=None,
            partition_key_range=None,
            partition_time_window=None,
            run_id=run_id,
            job_name=None,
            retry_number=0,
            extras={"request": tasks.encode(request)},
        )
        key = f"{self._prefix}/context.json"
        with aws_errors(f"Writing to {self._folder}"):
            self._s3.put_object(Bucket=self._bucket, Key=key, Body=json.dumps(context).encode())
        try:
            yield {
                "--dagster-pipes-context": encode_param({"bucket": self._bucket, "key": key}),
                "--dagster-pipes-messages": encode_param({"bucket": self._bucket, "key_prefix": self._prefix}),
            }
        finally:
            self._delete(key)

    def new_messages(self) -> Iterator[Any]:
        while True:
            key = f"{self._prefix}/{self._chunks_read + 1}.json"
            with aws_errors(f"Reading {self._folder}"):
                try:
                    chunk = self._s3.get_object(Bucket=self._bucket, Key=key)["Body"].read()
                except self._s3.exceptions.NoSuchKey:
                    return
            self._chunks_read += 1
            self._delete(key)
            yield from map(json.loads, chunk.splitlines())

    def _delete(self, key: str) -> None:
        with suppress(AwsError), aws_errors("Deleting"):  # the template's bucket expires what is left
            self._s3.delete_object(Bucket=self._bucket, Key=key)


class GlueRun:
    ENDS = ("SUCCEEDED", "FAILED", "STOPPED", "TIMEOUT", "ERROR", "EXPIRED")

    def __init__(self, config: Config, runner: Runner, arguments: dict[str, str]) -> None:
        self._glue, self._job = clients.client(config, "glue"), runner.job
        with aws_errors(f"Starting the Glue job {runner.job}"):
            # Queued, a run waits for its turn instead of failing at the job's limit of concurrent runs.
            started = self._glue.start_job_run(JobName=runner.job, Arguments=arguments, JobRunQueuingEnabled=True)
        self._id = started["JobRunId"]
        self.name = f"run {self._id} of the Glue job {runner.job}"

    def status(self) -> Status:
        with aws_errors(f"Watching {self.name}"):
            run = self._glue.get_job_run(JobName=self._job, RunId=self._id)["JobRun"]
        return Status(run["JobRunState"], run["JobRunState"] in self.ENDS, run.get("ErrorMessage"))

    def stop(self) -> None:
        with aws_errors(f"Stopping {self.name}"):
            errors = self._glue.batch_stop_job_run(JobName=self._job, JobRunIds=[self._id]).get("Errors")
        if errors:
            raise AwsError(f"Stopping {self.name} failed: {errors[0].get('ErrorDetail', {}).get('ErrorMessage')}")


class EmrServerlessRun:
    ENDS = ("SUCCESS", "FAILED", "CANCELLED")

    def __init__(self, config: Config, runner: Runner, arguments: dict[str, str]) -> None:
        self._emr = clients.client(config, "emr-serverless")
        words = [word for pair in arguments.items() for word in pair]
        with aws_errors(f"Starting a job on the EMR Serverless application {runner.application}"):
            started = self._emr.start_job_run(
                applicationId=runner.application,
                executionRoleArn=runner.role,
                name="lakehouse",
                jobDriver={"sparkSubmit": {"entryPoint": f"{runner.bundle}/job.py", "entryPointArguments": words}},
            )
        self._which = {"applicationId": runner.application, "jobRunId": started["jobRunId"]}
        self.name = f"run {started['jobRunId']} of the EMR Serverless application {runner.application}"

    def status(self) -> Status:
        with aws_errors(f"Watching {self.name}"):
            run = self._emr.get_job_run(**self._which)["jobRun"]
        return Status(run["state"], run["state"] in self.ENDS, run.get("stateDetails"))

    def stop(self) -> None:
        with aws_errors(f"Stopping {self.name}"):
            self._emr.cancel_job_run(**self._which)
