"""Start, watch and stop a run of the job on Glue or EMR Serverless."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from lakehouse.aws import clients
from lakehouse.aws.errors import AwsError, aws_errors
from lakehouse.config import Config
from lakehouse.config.runner import Runner


class Status(NamedTuple):
    state: str
    has_ended: bool
    reason: str | None


class JobRun(Protocol):
    name: str

    def status(self) -> Status: ...

    def stop(self) -> None: ...


def start(config: Config, runner: Runner, arguments: Mapping[str, str]) -> JobRun:
    kind = GlueRun if runner.type == "glue" else EmrServerlessRun
    return kind(config, runner, {"--config": f"{runner.bundle}/lakehouse.yaml", **runner.arguments, **arguments})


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
