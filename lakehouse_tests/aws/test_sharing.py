import pytest
from dagster import AssetKey

from lakehouse.aws import sharing
from lakehouse_tests.support.project import PRODUCTS, Project
from lakehouse_tests.support.stories import Daemon

ROLE, PARTNER, ANALYST = (
    "arn:aws:iam::123456789012:role/pipeline",
    "111122223333",
    "arn:aws:iam::123456789012:role/analyst",
)
COLUMNS = ["category", "quantity_available"]


class Producer:
    def __init__(self, root, aws):
        self.database, self.api = aws.bucket, aws.client("lakeformation")
        self.project = Project(root, catalog={"type": "glue"}, lake_formation={"pipeline_role": ROLE}, **aws.warehouse)
        glue, self.location = aws.client("glue"), f"{aws.bucket}/warehouse/products"
        glue.create_database(DatabaseInput={"Name": self.database, "Description": "kept"})
        storage = {"Location": f"s3://{self.location}", "Columns": [{"Name": name} for name in PRODUCTS["columns"]]}
        glue.create_table(DatabaseName=self.database, TableInput={"Name": "products", "StorageDescriptor": storage})
        self.table = {"Table": {"DatabaseName": self.database, "Name": "products"}}
        self.grant("IAM_ALLOWED_PRINCIPALS", "ALL")
        self.foundation = {
            (ROLE, "DataLocation", "DATA_LOCATION_ACCESS"),
            (ROLE, "Database", "ALL"),
            (ROLE, "Table", "ALL"),
        }

    def grant(self, principal, permission):
        principal = {"DataLakePrincipalIdentifier": principal}
        self.api.grant_permissions(Principal=principal, Resource=self.table, Permissions=[permission])

    def declare(self, **share):
        self.project.document["shares"] = (
            {"partner": {"table": "products", "principals": [PARTNER], **share}} if share else {}
        )
        self.project.edit()

    def apply(self, **share):
        """Apply twice, and return the grants beyond the pipeline's own."""
        self.declare(**share)
        self.project.run("share", "apply", "--yes")
        grants = self.grants()
        assert "0 changes made" in self.project.run("share", "apply").output and self.grants() == grants
        assert grants >= self.foundation
        return grants - self.foundation

    def grants(self):
        found = set()
        for entry in self.api.list_permissions()["PrincipalResourcePermissions"]:
            ((kind, resource),) = entry["Resource"].items()
            if self.database in str(resource):
                principal = entry["Principal"]["DataLakePrincipalIdentifier"]
                assert set(entry["PermissionsWithGrantOption"]) <= (
                    set(entry["Permissions"]) if principal == PARTNER else set()
                )
                found |= {(principal, ",".join(resource.get("ColumnNames", [kind])), p) for p in entry["Permissions"]}
        return found


@pytest.fixture
def producer(tmp_path, aws):
    return Producer(tmp_path, aws)


def test_exact_grants_after_adding_narrowing_and_removing_a_share(producer, aws):
    producer.grant(ANALYST, "SELECT")
    theirs, database = (ANALYST, "Table", "SELECT"), (PARTNER, "Database", "DESCRIBE")
    producer.declare(method="named")
    plan = producer.project.run("share", "plan").output
    assert plan.index(f"+ ALL on table products for {ROLE}") < plan.index("- ALL on table products for IAM_ALLOWED")
    assert producer.apply(method="named") == {
        theirs,
        database,
        (PARTNER, "Table", "SELECT"),
        (PARTNER, "Table", "DESCRIBE"),
    }
    assert producer.api.describe_resource(ResourceArn=f"arn:aws:s3:::{producer.location}")["ResourceInfo"]
    assert producer.apply(columns=COLUMNS) == {theirs, database, (PARTNER, "category,quantity_available", "SELECT")}
    assert producer.apply(columns=["category"]) == {theirs, database, (PARTNER, "category", "SELECT")}
    assert producer.apply() == {theirs}
    assert aws.client("glue").get_database(Name=producer.database)["Database"]["Description"] == "kept"


def test_a_share_by_tag_never_tags_the_database_and_narrows_to_columns(producer):
    def tagged():
        columns = {"TableWithColumns": producer.table["Table"] | {"ColumnNames": list(PRODUCTS["columns"])}}
        on_columns = producer.api.get_resource_lf_tags(Resource=columns).get("LFTagsOnColumns", [])
        assert not producer.api.get_resource_lf_tags(Resource={"Database": {"Name": producer.database}}).get(
            "LFTagOnDatabase"
        )
        on_table = producer.api.get_resource_lf_tags(Resource=producer.table).get("LFTagsOnTable")
        return bool(on_table), [column["Name"] for column in on_columns if column["LFTags"]]

    reading = {(PARTNER, "Database", "DESCRIBE"), (PARTNER, "LFTagPolicy", "SELECT")}
    assert producer.apply(method="tags") == reading | {(PARTNER, "LFTagPolicy", "DESCRIBE")}
    assert tagged() == (True, [])
    assert producer.apply(method="tags", columns=COLUMNS) == reading
    assert tagged() == (False, COLUMNS)
    assert producer.apply() == set() and tagged() == (False, [])


def test_a_grant_that_was_there_before_is_not_ours_to_revoke(producer):
    producer.grant(ANALYST, "SELECT")
    producer.apply(principals=[ANALYST])
    assert producer.apply() == {(ANALYST, "Table", "SELECT")}


def test_the_asset_applies_and_its_check_reports_drift(producer):
    producer.declare(columns=COLUMNS)
    daemon = Daemon(producer.project)

    def run():
        job = daemon.definitions.resolve_implicit_global_asset_job_def()
        (check,) = job.execute_in_process(asset_selection=[AssetKey("lakehouse_shares")]).get_asset_check_evaluations()
        return check

    assert run().passed and not sharing.plan(producer.project.config).changes
    producer.grant(PARTNER, "SELECT")
    assert f"Someone else granted SELECT on table products for {PARTNER}" in run().description and not run().passed


def test_the_raw_log_cannot_be_shared(producer):
    producer.declare(table="products_raw_cdc")
    assert "is not a table or a report" in producer.project.run("share", "plan", status=2).output
