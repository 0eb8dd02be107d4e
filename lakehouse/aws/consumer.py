"""The consumer's side of sharing: accept the RAM invitation, and link the shared database into this account."""

from lakehouse.aws.clients import client, paged
from lakehouse.aws.errors import aws_errors
from lakehouse.config import Config
from lakehouse.errors import LakehouseError


def accept(config: Config, producer: str, database: str, link: str) -> list[str]:
    """What was done. Nothing, the second time."""
    ram, glue, done = client(config, "ram"), client(config, "glue"), []
    with aws_errors("Accepting the share"):
        for invitation in list(paged(ram.get_resource_share_invitations, "resourceShareInvitations", "nextToken")):
            ours = invitation["senderAccountId"] == producer and invitation["resourceShareName"].startswith(
                "LakeFormation"
            )
            if ours and invitation["status"] == "PENDING":
                ram.accept_resource_share_invitation(
                    resourceShareInvitationArn=invitation["resourceShareInvitationArn"]
                )
                done.append(f"Accepted {invitation['resourceShareName']}")
        target = {"CatalogId": producer, "DatabaseName": database}
        try:
            existing = glue.get_database(Name=link)["Database"].get("TargetDatabase") or {}
        except glue.exceptions.EntityNotFoundException:
            glue.create_database(DatabaseInput={"Name": link, "TargetDatabase": target})
            return [*done, f"Linked {link} to {database} of account {producer}"]
    if not target.items() <= existing.items():
        raise LakehouseError(f"The database {link} exists and is not a link to that share. Choose another --link.")
    return done
