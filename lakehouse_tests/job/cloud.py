"""AWS on loopback, for jobs. It records each call, runs Glue's and EMR's jobs, and passes the rest on to moto."""

import http.client
import json
import sys
import threading
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

import boto3

from lakehouse_tests.job import calls
from lakehouse_tests.job.stack import Stack

EMR_STATES = {"SUCCEEDED": "SUCCESS", "STOPPED": "CANCELLED"}


@dataclass
class Run:
    script: str
    arguments: dict[str, str]
    id: str = field(default_factory=lambda: f"jr_{uuid.uuid4().hex}")
    stopping: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    status: int | None = None
    log: str = ""

    @property
    def argv(self):
        return [word for pair in self.arguments.items() for word in pair]

    @property
    def state(self):
        if not self.ended.is_set():
            return "RUNNING"
        if self.stopping.is_set():
            return "STOPPED"
        return "SUCCEEDED" if self.status == 0 else "FAILED"


class Cloud:
    def __init__(self, moto_url, launch):
        self.moto_url, self.stack, self.url = moto_url, Stack(moto_url), None
        self.launch = launch
        """Runs a Run to its end, and returns its exit status."""
        self.runs, self.calls = [], set()

    def client(self, service):
        """Return a client whose calls are not recorded."""
        return boto3.client(service, endpoint_url=self.moto_url)

    def put(self, folder, files):
        for name, content in files.items():
            self.client("s3").put_object(Bucket=self.stack.bucket, Key=f"{folder}/{name}", Body=content)

    def keys(self, prefix):
        listed = self.client("s3").list_objects_v2(Bucket=self.stack.bucket, Prefix=prefix)
        return [one["Key"] for one in listed.get("Contents", [])]

    def fire_trigger(self):
        """Do what Glue does when the schedule's time comes, and wait for the run."""
        (action,) = self.stack.resources["Trigger"]["Actions"]
        run = self._start_glue(action["JobName"], {})
        assert run.ended.wait(600)
        return run

    def forbidden(self, **roles):
        """Return the calls, made with these access keys, that the template would deny the role of that key."""
        made = [call for call in self.calls if call.role in roles]
        assert made
        return sorted(call for call in made if not self.stack.allows(roles[call.role], call.action, call.resource))

    def answer(self, method, path, headers, body):
        """Return the status and the body for a request that moto is not asked, or None."""
        service, operation = calls.signer(headers)[1], headers.get("X-Amz-Target", "").rpartition(".")[2]
        if service == "cloudformation":
            return self._cloudformation(dict(parse_qsl(body.decode(), keep_blank_values=True)))
        if service == "emr-serverless":
            return 200, json.dumps(self._emr(method, urlsplit(path).path.split("/"), body))
        if service == "glue" and "JobRun" in operation:
            request = json.loads(body)
            if request["JobName"] != self.stack.resources["Job"]["Name"]:
                return 400, json.dumps({"__type": "EntityNotFoundException", "message": "Job not found"})
            return 200, json.dumps(self._glue(operation, request))
        return None

    def _glue(self, operation, request):
        if operation == "StartJobRun":
            return {"JobRunId": self._start_glue(request["JobName"], request.get("Arguments", {})).id}
        if operation == "BatchStopJobRun":
            self._run(*request["JobRunIds"]).stopping.set()
            return {"SuccessfulSubmissions": [{"JobName": request["JobName"]}]}
        run = self._run(request["RunId"])
        return {"JobRun": {"JobRunState": run.state, "ErrorMessage": run.log[-200:]}}

    def _emr(self, method, path, body):
        if method == "POST":
            given = json.loads(body)["jobDriver"]["sparkSubmit"]
            words = given["entryPointArguments"]
            return {
                "jobRunId": self._start(Run(given["entryPoint"], dict(zip(words[::2], words[1::2], strict=True)))).id
            }
        run = self._run(path[4])
        if method == "DELETE":
            run.stopping.set()
        return {"jobRun": {"state": EMR_STATES.get(run.state, run.state), "stateDetails": run.log[-200:]}}

    def _start_glue(self, name, arguments):
        job = self.stack.resources["Job"]
        assert name == job["Name"]
        run = Run(job["Command"]["ScriptLocation"], job["DefaultArguments"] | arguments)
        run.arguments |= {"--JOB_NAME": name, "--JOB_RUN_ID": run.id}
        return self._start(run)

    def _start(self, run):
        def work():
            try:
                run.status = self.launch(run)
            finally:
                run.ended.set()

        self.runs.append(run)
        threading.Thread(target=work, daemon=True).start()
        return run

    def _run(self, run_id):
        return next(run for run in self.runs if run.id == run_id)

    def _cloudformation(self, request):
        """Answer `aws cloudformation deploy` and `describe-stacks`."""
        action, stack, content = request["Action"], self.stack, ""
        if action == "DescribeStacks" and not stack.resources:
            message = f"Stack with id {request['StackName']} does not exist"
            error = _xml(Error=_xml(Code="ValidationError", Message=message))
            return 400, _xml(ErrorResponse=error)
        if action == "DescribeStacks":
            outputs = "".join(_xml(member=_xml(OutputKey=k, OutputValue=escape(v))) for k, v in stack.outputs.items())
            content = _xml(Stacks=_xml(member=_xml(StackStatus=self._stack_status, Outputs=outputs)))
        elif action == "GetTemplateSummary":
            content = _xml(Parameters="".join(_xml(member=_xml(ParameterKey=name)) for name in stack.parameters))
        elif action == "CreateChangeSet":
            keys = {key.removesuffix("Key"): name for key, name in request.items() if key.endswith(".ParameterKey")}
            values = {name: request.get(f"{key}Value", stack.parameters.get(name)) for key, name in keys.items()}
            self._change, content = (request["TemplateBody"], values), _xml(Id="change")
        elif action == "DescribeChangeSet":
            content = _xml(Status="CREATE_COMPLETE")
        else:
            assert action == "ExecuteChangeSet", action
            self._stack_status = "UPDATE_COMPLETE" if stack.resources else "CREATE_COMPLETE"
            stack.deploy(*self._change)
        return 200, _xml(**{f"{action}Response": _xml(**{f"{action}Result": content})})


def _xml(**elements):
    return "".join(f"<{name}>{content}</{name}>" for name, content in elements.items())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        cloud, body = self.server.cloud, self._body()
        cloud.calls.update(calls.calls_of(self.command, self.path, self.headers, body))
        if own := cloud.answer(self.command, self.path, self.headers, body):
            status, content = own[0], own[1].encode()
            headers = [("Content-Length", len(content))]
        else:
            status, headers, content = self._ask_moto(body)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _ask_moto(self, body):
        headers = {k: v for k, v in self.headers.items() if k.lower() not in ("expect", "transfer-encoding")}
        with closing(http.client.HTTPConnection(urlsplit(self.server.cloud.moto_url).netloc)) as moto:
            moto.request(self.command, self.path, body, headers)
            response = moto.getresponse()
            content = response.read()
        length = [] if response.getheader("Content-Length") else [("Content-Length", len(content))]
        return response.status, [*response.getheaders(), *length], content

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        while self.rfile.readline().strip():  # trailers
            pass
        return body


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a job that ends drops its connections
            super().handle_error(request, address)


@contextmanager
def serving(moto_url, launch):
    cloud = Cloud(moto_url, launch)
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.cloud, cloud.url = cloud, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield cloud
        finally:
            for run in cloud.runs:
                run.stopping.set()
                run.ended.wait(60)
            server.shutdown()
