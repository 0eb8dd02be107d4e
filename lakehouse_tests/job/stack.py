"""Deploy the CloudFormation template onto moto, whose own CloudFormation knows neither Glue nor AWS::NoValue."""

import re
import uuid
from fnmatch import fnmatchcase

import boto3
from cfnlint.decode import cfn_yaml

ACCOUNT, REGION = "123456789012", "us-east-1"
NO_VALUE = object()


class Stack:
    def __init__(self, moto_url):
        self._url, self.bucket, self.parameters = moto_url, f"b{uuid.uuid4().hex[:12]}", {}
        self.resources, self.outputs = {}, {}

    def deploy(self, template_text, parameters):
        """Work out each resource's properties, and make the bucket, the queue and the database."""
        self._template = template = cfn_yaml.loads(template_text)
        assert parameters.keys() <= template["Parameters"].keys()
        self.parameters = {name: one["Default"] for name, one in template["Parameters"].items()}
        self.parameters |= parameters
        is_new, self._queue_url = (
            not self.resources,
            self._client("sqs").create_queue(QueueName=self.bucket)["QueueUrl"],
        )
        self.resources = {
            name: self._resolved(one["Properties"])
            for name, one in template["Resources"].items()
            if "Condition" not in one or self._holds(one["Condition"])
        }
        self.outputs = {name: self._resolved(one["Value"]) for name, one in template["Outputs"].items()}
        if is_new:
            self._create()

    def allows(self, role, action, resource):
        properties = self.resources[role]
        managed = [self.resources[name] for name in properties["ManagedPolicyArns"]]
        return any(
            action in _listed(statement["Action"])
            and any(fnmatchcase(resource, pattern) for pattern in _listed(statement["Resource"]))
            for policy in [*managed, *properties["Policies"]]
            for statement in policy["PolicyDocument"]["Statement"]
        )

    def _create(self):
        s3, glue = self._client("s3"), self._client("glue")
        s3.create_bucket(Bucket=self.bucket)
        (given,) = self.resources["Bucket"]["NotificationConfiguration"]["QueueConfigurations"]
        wanted = {"QueueArn": given["Queue"], "Events": [given["Event"]]}
        wanted["Filter"] = {"Key": {"FilterRules": given["Filter"]["S3Key"]["Rules"]}}
        s3.put_bucket_notification_configuration(
            Bucket=self.bucket, NotificationConfiguration={"QueueConfigurations": [wanted]}
        )
        glue.create_database(DatabaseInput=self.resources["Database"]["DatabaseInput"])

    def _client(self, service):
        return boto3.client(service, endpoint_url=self._url)

    def _holds(self, condition):
        return self._resolved(self._template["Conditions"][condition])

    def _resolved(self, node):
        match node:
            case {"Ref": name}:
                return self._value(name)
            case {"Fn::GetAtt": [name, attribute]}:
                return self._value(f"{name}.{attribute}")
            case {"Fn::Sub": text}:
                return re.sub(r"\$\{(.+?)\}", lambda found: self._value(found[1]), text)
            case {"Fn::If": [condition, then, otherwise]}:
                return self._resolved(then if self._holds(condition) else otherwise)
            case {"Fn::Equals": [one, other]}:
                return self._resolved(one) == self._resolved(other)
            case {"Fn::Not": [one]}:
                return not self._resolved(one)
            case dict():
                return {str(key): value for key, one in node.items() if (value := self._resolved(one)) is not NO_VALUE}
            case list():
                return [value for value in map(self._resolved, node) if value is not NO_VALUE]
        return str(node) if isinstance(node, str) else node

    def _value(self, name):
        known = {
            "AWS::AccountId": ACCOUNT,
            "AWS::NoValue": NO_VALUE,
            "AWS::Partition": "aws",
            "AWS::Region": REGION,
            "Bucket": self.bucket,
            "Bucket.Arn": f"arn:aws:s3:::{self.bucket}",
            "Queue": self._queue_url,
            "Queue.Arn": f"arn:aws:sqs:{REGION}:{ACCOUNT}:{self.bucket}",
            **{f"{role}.Arn": f"arn:aws:iam::{ACCOUNT}:role/{role}" for role in ("JobRole", "PipelineRole")},
            **self.parameters,
        }
        if name in known:
            return known[name]
        return self._resolved(self._template["Resources"][name]["Properties"].get("Name", name))


def _listed(value):
    return value if isinstance(value, list) else [value]
