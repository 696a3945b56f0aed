"""boto3 against the AWS simulator."""

import os

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.clouds import Stock
from tests.support.clouds.customers import PUBLIC_KEY, answers, ssh
from tests.support.waiting import until

IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"
SSH = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield boto3.Session()


@pytest.fixture
def aws(clouds):
    clouds["aws"].stock(Stock("A10G", "1.006"))
    clouds["aws"].stock(Stock("A10G", "0.42", spot=True))
    return clouds["aws"]


@pytest.fixture
def client(session, aws):
    def make(service="ec2", region="us-east-1", key=aws.key):
        id, secret = key.split(":")
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        keys = {"aws_access_key_id": id, "aws_secret_access_key": secret}
        return session.client(service, region, endpoint_url=aws.url, config=config, **keys)

    return make


@pytest.fixture
def ec2(client):
    return client()


def run(ec2, **options):
    images = ec2.describe_images(Owners=["amazon"], Filters=[{"Name": "name", "Values": [IMAGE]}])["Images"]
    image = max(images, key=lambda image: image["CreationDate"])
    assert image["Name"].endswith("20261120") and image["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 75
    arguments = {"ImageId": image["ImageId"], "InstanceType": "g5.xlarge", "MinCount": 1, "MaxCount": 1}
    return ec2.run_instances(**arguments | options)["Instances"][0]["InstanceId"]


def once(ec2, id, state):
    filters = [{"Name": "instance-state-name", "Values": [state]}]
    return until(lambda: ec2.describe_instances(InstanceIds=[id], Filters=filters)["Reservations"])[0]["Instances"][0]


def test_an_instance_is_reached_only_through_an_open_group_and_leaves_nothing(clouds, aws, ec2):
    group = ec2.create_security_group(GroupName="ours", Description="ssh")["GroupId"]
    ec2.import_key_pair(KeyName="ours", PublicKeyMaterial=PUBLIC_KEY)
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": "ours"}]}]
    script = "#!/bin/sh\necho booted >>/home/ubuntu/log"
    id = run(ec2, KeyName="ours", SecurityGroupIds=[group], TagSpecifications=tags, UserData=script)

    def address():
        return "ubuntu", once(ec2, id, "running")["PublicIpAddress"], int(clouds.urls["GPUEXT_SSH_PORT"])

    first = address()
    assert first[1].startswith("127.") and not answers(first)
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[SSH])
    until(lambda: answers(first) and (aws.instances[0].home / "log").exists())
    assert aws.instances[0].label == "ours" and len(aws.leftovers()) == 3

    ec2.stop_instances(InstanceIds=[id])
    assert "PublicIpAddress" not in once(ec2, id, "stopped")
    ec2.start_instances(InstanceIds=[id])
    assert address() != first and ssh(address(), "cat log").stdout == "booted\n"

    aws.transition_s = 100
    ending = ec2.terminate_instances(InstanceIds=[id])["TerminatingInstances"][0]
    assert ending["CurrentState"]["Name"] == "shutting-down"
    with pytest.raises(ClientError, match="DependencyViolation"):
        ec2.delete_security_group(GroupId=group)
    aws.transition_s = 0
    once(ec2, id, "terminated")
    ec2.delete_security_group(GroupId=group)
    ec2.delete_key_pair(KeyName="ours")
    assert aws.leftovers() == []


def test_keys_and_regions(aws, client, ec2):
    assert client("sts").get_caller_identity()["Account"]
    assert [region["RegionName"] for region in ec2.describe_regions()["Regions"]] == aws.regions
    for refused in (client(key="AKIAOTHER:secret"), client(key=aws.key + "x"), client(region="ap-east-1")):
        with pytest.raises(ClientError, match="AuthFailure"):
            refused.describe_instances()
    with pytest.raises(ClientError, match="InvalidClientTokenId"):
        client("sts", key="AKIAOTHER:secret").get_caller_identity()


def test_spot(aws, ec2):
    history = ec2.describe_spot_price_history(InstanceTypes=["g5.xlarge"], ProductDescriptions=["Linux/UNIX"])
    assert [row["SpotPrice"] for row in history["SpotPriceHistory"]] == ["0.420000"]
    with pytest.raises(ClientError, match="SpotMaxPriceTooLow"):
        run(ec2, InstanceMarketOptions={"MarketType": "spot", "SpotOptions": {"MaxPrice": "0.41"}})
    id = run(ec2, InstanceMarketOptions={"MarketType": "spot"})
    assert once(ec2, id, "running")["InstanceLifecycle"] == "spot"
    with pytest.raises(ClientError, match="UnsupportedOperation"):
        ec2.stop_instances(InstanceIds=[id])
    aws.preempt(aws.instances[0])
    assert once(ec2, id, "terminated")["StateReason"]["Code"] == "Server.SpotInstanceTermination"


def test_refusals(aws, ec2):
    with pytest.raises(ClientError, match="InvalidBlockDeviceMapping"):
        run(ec2, BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 40}}])
    aws.fail("create", "rate_limit")
    with pytest.raises(ClientError, match="RequestLimitExceeded"):
        run(ec2)
    aws.stocks[0].gone = True
    with pytest.raises(ClientError, match="InsufficientInstanceCapacity"):
        run(ec2)
    assert aws.instances == []


def test_a_client_token_launches_once(aws, ec2):
    assert run(ec2, ClientToken="once") == run(ec2, ClientToken="once") == aws.instances[-1].id
    with pytest.raises(ClientError, match="IdempotentParameterMismatch"):
        run(ec2, ClientToken="once", UserData="other")
    assert len(aws.instances) == 1


def test_lists_page_and_lag(aws, ec2):
    aws.page_size, aws.hidden_for = 2, 1
    ids = [aws.add_foreign("theirs").id, aws.add_foreign("theirs too").id, run(ec2)]
    with pytest.raises(ClientError, match=r"InvalidInstanceID\.NotFound"):
        ec2.describe_instances(InstanceIds=ids[2:])
    pages = ec2.get_paginator("describe_instances").paginate()
    assert [[each["Instances"][0]["InstanceId"] for each in page["Reservations"]] for page in pages] == [
        ids[:2],
        ids[2:],
    ]


@pytest.mark.parametrize(("behaviour", "state"), [("stop", "stopped"), ("terminate", "terminated")])
def test_a_shutdown_from_inside_follows_the_instance_s_setting(aws, ec2, behaviour, state):
    aws.fast_clock = True
    id = run(ec2, InstanceInitiatedShutdownBehavior=behaviour, UserData="#!/bin/sh\nshutdown -h +2")
    assert once(ec2, id, state)["InstanceId"] == id
