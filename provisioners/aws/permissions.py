"""Whether the login has the permissions in policy.json, asked of IAM's policy simulator."""

import json
import shlex
from collections.abc import Iterator
from importlib.resources import files
from typing import TYPE_CHECKING, Any, cast

from provisioners.aws import instances, network
from provisioners.aws.api import GLOBAL_REGION, Api
from provisioners.aws.errors import tolerating
from provisioners.types import Offer, Tags

if TYPE_CHECKING:
    from types_boto3_iam import IAMClient
    from types_boto3_iam.type_defs import ContextEntryTypeDef

POLICY = files("provisioners.aws") / "policy.json"


def lacking(api: Api, caller: str) -> list[str]:
    """The actions that the login is denied. The simulator is itself a permission."""
    kind, name = _principal(caller)
    if kind == "root":
        return []
    with api.calling(GLOBAL_REGION):
        iam = api.iam()
        # A session's ARN lacks its role's path.
        source = iam.get_role(RoleName=name)["Role"]["Arn"] if kind == "role" else caller
        statements = json.loads(POLICY.read_text())["Statement"]
        denied = [action for statement in statements for action in _denied(iam, source, statement)]
    return list(dict.fromkeys(denied))


def rehearse_launch(api: Api, offer: Offer, image: str, chosen_subnet: str | None) -> None:
    """Have EC2 judge a launch without carrying it out. Raises what the launch would."""
    with api.calling(offer.region), tolerating("DryRunOperation"):  # which is its yes
        ec2 = api.ec2(offer.region)
        subnet = network.subnet_in(ec2, offer.zone, chosen_subnet)
        ec2.run_instances(
            DryRun=True,
            MinCount=1,
            MaxCount=1,
            ImageId=image,
            InstanceType=cast(Any, offer.instance_type),
            NetworkInterfaces=[{"DeviceIndex": 0, "SubnetId": subnet.id}],
            TagSpecifications=instances.write_tags(Tags("doctor", "doctor", "doctor-0", 0)),
        )


def grant_command(caller: str) -> str:
    kind, name = _principal(caller)
    document = shlex.quote(f"file://{POLICY}")
    # A managed policy, because a user's inline ones may total only 2,048 characters.
    return (
        f"aws iam create-policy --policy-name etrain --policy-document {document}"
        f" && aws iam attach-{kind}-policy --{kind}-name {name}"
        f" --policy-arn arn:aws:iam::{caller.split(':')[4]}:policy/etrain"
    )


def _principal(caller: str) -> tuple[str, str]:
    kind, *path = caller.split(":", 5)[5].split("/")
    if kind == "assumed-role":
        return "role", path[0]
    return ("user", path[-1]) if path else ("root", "")


def _denied(iam: "IAMClient", source: str, statement: dict[str, Any]) -> Iterator[str]:
    conditions = [pair for test in statement.get("Condition", {}).values() for pair in test.items()]
    context: list[ContextEntryTypeDef] = [
        {"ContextKeyName": key, "ContextKeyValues": [value], "ContextKeyType": "string"}
        for key, value in conditions
    ]
    for question in _questions(statement, account=source.split(":")[4]):
        answer = iam.simulate_principal_policy(
            PolicySourceArn=source, ContextEntries=context, **question
        )
        for result in answer["EvaluationResults"]:
            # The simulator misjudges conditions that it has no values for, such as the region.
            organisation = result.get("OrganizationsDecisionDetail", {})
            shut = not organisation.get("AllowedByOrganizations", True)
            unsure = shut or result.get("MissingContextValues")
            if result["EvalDecision"] != "allowed" and not unsure:
                yield result["EvalActionName"]


def _questions(statement: dict[str, Any], account: str) -> list[dict[str, Any]]:
    pattern = statement["Resource"]
    if isinstance(pattern, list):
        pattern = pattern[0]  # the nodes'; only some users need the supervisor's
    if pattern == "*":
        return [{"ActionNames": statement["Action"]}]
    sample = pattern.replace("iam::*:", f"iam::{account}:").replace(":*:", f":{GLOBAL_REGION}:")
    # Singly, because given a resource the simulator may refuse a mixture of actions.
    return [
        {"ActionNames": [action], "ResourceArns": [sample.replace("*", "sample")]}
        for action in statement["Action"]
    ]
