"""AWS: moto's EC2 and STS, with the stock, limits, delays and boxes that moto lacks."""

import base64
import functools
import ipaddress
import secrets
from urllib.parse import parse_qsl

from tests.support.clouds.api.listener import Refusal, Reply
from tests.support.clouds.catalog import catalog_row
from tests.support.clouds.cloud import Cloud, timestamp
from tests.support.clouds.stock import Stock, obtainable

from .aws_volumes import Ebs
from .aws_wire import XML, filter_values, is_signed_with, listing, parse, put, refusal, signature_of, values, xml_reply

OPERATIONS = {
    "DescribeSpotPriceHistory": "offers",
    "DescribeInstanceTypeOfferings": "offers",
    "DescribeInstanceTypes": "offers",
    "RunInstances": "create",
    "DescribeInstances": "list",
    "StopInstances": "stop",
    "StartInstances": "start",
    "TerminateInstances": "destroy",
    "GetCallerIdentity": "auth",
}
STATES = {
    "booting": ("pending", 0),
    "failed": ("pending", 0),
    "running": ("running", 16),
    "deleting": ("shutting-down", 32),
    "gone": ("terminated", 48),
    "stopping": ("stopping", 64),
    "stopped": ("stopped", 80),
}
FAMILIES = {
    "A100-40GB": "p4d",
    "A100-80GB": "p4de",
    "H100": "p5",
    "A10G": "g5",
    "L4": "g6",
    "L40S": "g6e",
    "T4": "g4dn",
    "T4G": "g5g",
}
TYPES = {("p4d", 8): "24xlarge", ("p4de", 8): "24xlarge", ("p5", 1): "4xlarge"}
SIZES = {1: "xlarge", 4: "12xlarge", 8: "48xlarge"}
SPOT = "InstanceMarketOptions.SpotOptions."
#: Machines with no GPU, which every region has.
SMALL = {"t3.medium": "0.0416", "t4g.medium": "0.0336"}
ADDRESS_PER_HOUR = 0.005
USER_DATA_BYTES = 16 * 1024


class Aws(Ebs, Cloud):
    name = "aws"
    default_region = "us-east-1"
    names_port = False
    disk_rates = (0.08, 0.08)

    def __init__(self, *arguments):
        self.regions = ["us-east-1", "us-east-2", "us-west-2", "eu-west-1"]  # those that the account has enabled
        self._account = None
        self._launches = {}
        super().__init__(*arguments)
        self.key = f"AKIA{secrets.token_hex(8).upper()}:{secrets.token_hex(20)}"

    @property
    def key_env(self):
        return dict(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), self.key.split(":"), strict=True))

    @property
    def account(self):
        if not self._account:
            from .moto_account import Account

            self._account = Account()
        return self._account

    def close(self):
        super().close()
        if self._account:
            self._account.close()

    def catalog_rows(self):
        return [catalog_row(stock, instance_type(stock)) for stock in self.stocks]

    def add_foreign(self, name):
        with self.lock:
            stock = Stock("A10G", "1.00", region=self.default_region)
            tag = {"ResourceType": "instance", "Tag.1.Key": "Name", "Tag.1.Value": name}
            form = {"Action": "RunInstances", "MinCount": "1", "MaxCount": "1", "InstanceType": instance_type(stock)}
            form |= {"ImageId": next(iter(self.account.region(stock.region).amis))}
            form |= {f"TagSpecification.1.{field}": value for field, value in tag.items()}
            id = self._moto(stock.region, form).findtext("instancesSet/item/instanceId")
            instance = self.rent(stock, name, form, id=id, foreign=True)
            instance.hidden_for = 0
            instance.enter("running")
            return instance

    def refusals(self):
        return {
            "rate_limit": refusal(503, "RequestLimitExceeded", "Request limit exceeded."),
            "error": refusal(500, "InternalError", "An internal error has occurred"),
            "no_credit": refusal(400, "VcpuLimitExceeded", "You have requested more vCPU capacity than your limit."),
        }

    def error(self, status, message):
        return refusal(status, "InvalidParameterValue", message)

    def carries_account_key(self, request):
        id, secret = self.key.split(":")
        return signature_of(request).key_id == id and is_signed_with(request, secret)

    def find_handler(self, request):
        request.body = dict(parse_qsl(request.raw.decode(errors="replace"), keep_blank_values=True))
        action = request.body.get("Action", "")
        request.op = OPERATIONS.get(action, "keys" if "KeyPair" in action or "SecurityGroup" in action else "other")
        return functools.partial(self._respond, request, action)

    def belongings(self):
        found = []
        for region, records in self._account.regions.items() if self._account else ():
            groups = [group for group in records.describe_security_groups() if group.name != "default"]
            found += [f"security group {group.name} in {region}" for group in groups]
            found += [f"key pair {name} in {region}" for name in records.key_pairs]
        for instance in self.instances:
            if "false" in values(instance.asked, "BlockDeviceMapping.N.Ebs.DeleteOnTermination"):
                found.append(f"volume of {instance.id}")
        return found + [f"root disk {volume.id}" for volume in self.volumes if volume.bill]

    def hourly(self, instance):
        return instance.stock.usd + ADDRESS_PER_HOUR

    def boot(self, instance):
        self.watch(instance)
        if instance.boots == 1 and (instance.boot_script or "").startswith("#!"):
            instance.box.run_script(instance.boot_script)

    def watch(self, instance):
        rules = [rule for group in self._groups(instance) for rule in group.ingress_rules]
        instance.box.serve_ssh(_has_public_address(instance) and any(map(_lets_ssh_in, rules)))

    def powered_off(self, instance):
        ends = instance.spot or self._record(instance).instance_initiated_shutdown_behavior == "terminate"
        (self.destroy if ends else self.stop)(instance)

    def destroy(self, instance):
        if instance.state != "gone":
            instance.box.power_off()
            self.keep_root_disk(instance)
            self._record(instance).terminate()
        super().destroy(instance)

    def _respond(self, request, action):
        signature, form = signature_of(request), request.body
        if signature.service == "sts":
            if not request.account_key:
                known = signature.key_id == self.key.split(":")[0]
                code = "SignatureDoesNotMatch" if known else "InvalidClientTokenId"
                raise refusal(403, code, "The security token or signature in the request is invalid.", "sts")
            return Reply(*self.account.call("sts", self.default_region, form), XML)
        if not request.account_key or signature.region not in self.regions:  # a disabled region answers the same
            raise refusal(401, "AuthFailure", "AWS was not able to validate the provided access credentials")
        for instance in self.instances:  # moto's own changes are instant, and its filters must see ours
            state = self._record(instance).instance_state
            state.name, state.code = STATES[instance.phase]
        self._update_attachments()
        handlers = {
            "AttachVolume": self._attach_volume,
            "DetachVolume": self._detach_volume,
            "DeleteVolume": self._delete_volume,
            "DescribeRegions": self._describe_regions,
            "DescribeSpotPriceHistory": self._spot_prices,
            "DescribeInstanceTypeOfferings": self._offerings,
            "RunInstances": self._run,
            "DescribeInstances": self._describe,
            "StopInstances": self._stop,
            "StartInstances": self._start,
            "ModifyInstanceAttribute": self._modify,
            "TerminateInstances": self._terminate,
            "DeleteSecurityGroup": self._delete_group,
        }
        return xml_reply(handlers.get(action, self._moto)(signature.region, form))

    def _moto(self, region, form):
        status, body = self.account.call("ec2", region, form)
        if status != 200:
            raise Refusal(status, body, XML)
        return parse(body)

    def _describe_regions(self, region, form):
        rows = [{"regionName": name, "optInStatus": "opt-in-not-required"} for name in self.regions]
        return listing(form["Action"], "regionInfo", rows)

    def _spot_prices(self, region, form):
        types = values(form, "InstanceType.N") or filter_values(form, "instance-type")
        products = values(form, "ProductDescription.N") or filter_values(form, "product-description")
        rows = [
            {
                "instanceType": instance_type(stock),
                "productDescription": product,
                "spotPrice": f"{stock.usd + licence:.6f}",
                "timestamp": timestamp(),
                "availabilityZone": f"{region}a",
            }
            for stock in self._stocked(region, types)
            for product, licence in (("Linux/UNIX", 0), ("Windows", 0.2))
            if stock.spot and product in (products or [product])
        ]
        return self._paged(listing(form["Action"], "spotPriceHistorySet", rows), "spotPriceHistorySet", form)

    def _offerings(self, region, form):
        kind = form.get("LocationType", "region")
        types = dict.fromkeys(map(instance_type, self._stocked(region, filter_values(form, "instance-type"))))
        place = {"locationType": kind, "location": region if kind == "region" else f"{region}a"}
        root = listing(form["Action"], "instanceTypeOfferingSet", [{"instanceType": name} | place for name in types])
        return self._paged(root, "instanceTypeOfferingSet", form)

    def _run(self, region, form):
        token = form.get("ClientToken")
        if earlier := self._launches.get((region, token)):
            if earlier[0] != form:
                raise refusal(400, "IdempotentParameterMismatch", "The client token was used with other arguments.")
            return self._as_it_is(parse(earlier[1]))
        records, spot = self.account.region(region), form.get("InstanceMarketOptions.MarketType") == "spot"
        disk_gb, script = self._check_launch(records, form)
        stock = obtainable(each for each in self._stocked(region, [form.get("InstanceType")]) if each.spot == spot)
        if not spot and (price := SMALL.get(form.get("InstanceType"))):
            stock = Stock("none", price, count=0, region=region, name=form["InstanceType"])
        if not stock or stock.gone:
            message = f"We currently do not have sufficient {form.get('InstanceType')} capacity."
            raise refusal(500, "InsufficientInstanceCapacity", message)
        if float(form.get(SPOT + "MaxPrice", "inf")) < stock.usd:
            raise refusal(400, "SpotMaxPriceTooLow", f"Your Spot request price is lower than {stock.price}.")
        root = self._moto(region, form)
        id = root.findtext("instancesSet/item/instanceId")
        tags = {tag["key"]: tag["value"] for tag in records.get_instance(id).get_tags()}
        label = tags.get("Name") or next(iter(tags.values()), None)
        instance = self.rent(stock, label, form, id=id, disk_gb=disk_gb, spot=spot, boot_script=script)
        if "KeyName" in form:
            instance.box.authorize(records.key_pairs[form["KeyName"]].material_public.decode())
        if token:
            self._launches[region, token] = form, xml_reply(root).body
        return self._as_it_is(root)

    def _check_launch(self, records, form):
        """Refuses what EC2 would and moto does not. Gives the disk's size and the user data."""
        if (form.get("MinCount"), form.get("MaxCount")) != ("1", "1") or len(form.get("ClientToken", "")) > 64:
            raise self.error(400, "Only one instance is simulated per call, with a token of at most 64 characters")
        if not (image := records.amis.get(form.get("ImageId"))):
            raise refusal(400, "InvalidAMIID.NotFound", f"The image id '[{form.get('ImageId')}]' does not exist")
        if image.architecture != ("arm64" if form.get("InstanceType", "").startswith(("g5g.", "t4g.")) else "x86_64"):
            raise self.error(400, "The architecture of the instance type does not match that of the AMI")
        if "KeyName" in form and form["KeyName"] not in records.key_pairs:
            raise refusal(400, "InvalidKeyPair.NotFound", f"The key pair '{form['KeyName']}' does not exist")
        for id in _group_ids(form):
            if not records.get_security_group_from_id(id):
                raise refusal(400, "InvalidGroup.NotFound", f"The security group '{id}' does not exist")
        stops = form.get(SPOT + "InstanceInterruptionBehavior", "terminate") != "terminate"
        if stops or form.get(SPOT + "SpotInstanceType", "one-time") != "one-time":
            raise refusal(
                400, "InvalidParameterCombination", "Only one-time spot requests that terminate are simulated"
            )
        script = base64.b64decode(form.get("UserData", ""))
        if len(script) > USER_DATA_BYTES:
            raise self.error(400, f"User data is limited to {USER_DATA_BYTES} bytes")
        disk_gb = image_gb = image.block_device_mappings[0]["Ebs"]["VolumeSize"]
        if form.get("BlockDeviceMapping.1.DeviceName") == image.root_device_name:
            disk_gb = int(form.get("BlockDeviceMapping.1.Ebs.VolumeSize", image_gb))
        if disk_gb < image_gb:
            message = f"Volume of size {disk_gb}GB is smaller than the snapshot, expect size >= {image_gb}GB"
            raise refusal(400, "InvalidBlockDeviceMapping", message)
        return disk_gb, script.decode(errors="replace") or None

    def _describe(self, region, form):
        ids = values(form, "InstanceId.N")
        if ids and "MaxResults" in form:
            raise refusal(400, "InvalidParameterCombination", "instancesSet cannot be used with maxResults")
        here = [each for each in self.instances if each.stock.region == region and (not ids or each.id in ids)]
        shown = {each.id for each in self.listed(here)}
        if missing := set(ids) - shown:
            raise refusal(400, "InvalidInstanceID.NotFound", f"The instance ID '{min(missing)}' does not exist")
        unpaged = {name: value for name, value in form.items() if name not in ("NextToken", "MaxResults")}
        root = self._moto(region, unpaged if ids else unpaged | {"MaxResults": "100000"})
        for reservation in root.findall("reservationSet/item"):
            if reservation.findtext("instancesSet/item/instanceId") not in shown:
                root.find("reservationSet").remove(reservation)
        return self._paged(self._as_it_is(root), "reservationSet", form)

    def _stop(self, region, form):
        instances = self._named(region, form)
        if any(each.spot for each in instances):
            raise refusal(400, "UnsupportedOperation", "You can't stop an instance of a one-time Spot request.")
        self._require(instances, ("running", "stopping", "stopped"))
        return self._apply(region, form, self.stop, instances)

    def _modify(self, region, form):
        """moto lacks the attribute for a shutdown."""
        if "BlockDeviceMapping.1.DeviceName" in form:
            return self._moto(region, form)
        (instance,) = self._named(region, {"InstanceId.1": form["InstanceId"]})
        if instance.spot:
            raise refusal(400, "UnsupportedOperation", "The shutdown behavior of a Spot Instance cannot be modified.")
        behaviour = form["InstanceInitiatedShutdownBehavior.Value"]
        self._record(instance).instance_initiated_shutdown_behavior = behaviour
        return listing(form["Action"], "unused", [])

    def _start(self, region, form):
        instances = self._named(region, form)
        self._require(instances, ("booting", "running", "stopped"))
        stopped = [each for each in instances if each.phase == "stopped"]
        if any(each.stock.gone for each in stopped):
            raise refusal(500, "InsufficientInstanceCapacity", "Insufficient capacity.")
        return self._apply(region, form, self.start, stopped)

    def _terminate(self, region, form):
        instances = self._named(region, form)
        if form.get("DryRun") == "true":
            raise refusal(412, "DryRunOperation", "Request would have succeeded, but DryRun flag is set.")
        root = listing(form["Action"], "instancesSet", [{"instanceId": each.id} for each in instances])
        for item, instance in zip(root.find("instancesSet"), instances, strict=True):
            _put_state(item, "previousState", instance)
            self.destroy(instance)
            _put_state(item, "currentState", instance)
        return root

    def _delete_group(self, region, form):
        for instance in self.instances:
            for group in self._groups(instance) if instance.phase != "gone" and instance.stock.region == region else ():
                if form.get("GroupId") == group.id or form.get("GroupName") == group.name:
                    raise refusal(400, "DependencyViolation", f"resource {group.id} has a dependent object")
        return self._moto(region, form)

    def _apply(self, region, form, change, instances):
        root = self._moto(region, form)
        for instance in instances:
            change(instance)
        return root

    def _require(self, instances, phases):
        for instance in instances:
            if instance.phase not in phases:
                raise refusal(400, "IncorrectInstanceState", f"The instance '{instance.id}' is not in a valid state.")

    def _named(self, region, form):
        here, ids = (
            {each.id: each for each in self.instances if each.stock.region == region},
            values(form, "InstanceId.N"),
        )
        if missing := set(ids) - set(here):
            raise refusal(400, "InvalidInstanceID.NotFound", f"The instance ID '{min(missing)}' does not exist")
        return [here[id] for id in ids]

    def _stocked(self, region, types):
        return [each for each in self.stocks if each.region == region and (not types or instance_type(each) in types)]

    def _record(self, instance):
        return self.account.region(instance.stock.region).get_instance(instance.id)

    def _groups(self, instance):
        records = self.account.region(instance.stock.region)
        named = [*map(records.get_security_group_from_id, _group_ids(instance.asked))]
        return [group for group in named or self._record(instance).security_groups if group]

    def _paged(self, root, tag, form):
        if not 5 <= int(form.get("MaxResults", 5)) <= 1000:
            raise self.error(400, "MaxResults must be between 5 and 1000")
        items = root.find(tag)
        items[:], token = self.page(list(items), form.get("NextToken"), form.get("MaxResults", 1000))
        put(root, "nextToken", token)
        return root

    def _as_it_is(self, root):
        """Puts in the state and the box's address. moto makes up public addresses, which must never be dialled."""
        for parent in root.findall(".//association/.."):
            put(parent, "association", None)
        for item in root.findall(".//instancesSet/item"):
            instance = next(each for each in self.instances if each.id == item.findtext("instanceId"))
            address = instance.box.host if instance.phase == "running" and _has_public_address(instance) else None
            put(item, "ipAddress", address)
            put(item, "privateIpAddress", instance.box.host.replace("127.0.", "127.1.", 1))
            put(item, "dnsName", address or "")
            _put_state(item, "instanceState", instance)
            if instance.preempted:
                put(item, "stateReason", "")
                put(item.find("stateReason"), "code", "Server.SpotInstanceTermination")
        return root


def instance_type(stock):
    """The real name, or one in the same style for a machine that AWS does not sell."""
    family = FAMILIES.get(stock.gpu, "g" + stock.gpu.lower().replace(" ", ""))
    size = TYPES.get((family, stock.count)) or SIZES.get(stock.count, f"{3 * stock.count}xlarge")
    return stock.name or f"{family}.{size}"


def _put_state(item, tag, instance):
    put(item, tag, "")
    for name, value in zip(("name", "code"), STATES[instance.phase], strict=True):
        put(item.find(tag), name, value)


def _group_ids(form):
    return values(form, "SecurityGroupId.N") + values(form, "NetworkInterface.N.SecurityGroupId.N")


def _has_public_address(instance):
    return "false" not in values(instance.asked, "NetworkInterface.N.AssociatePublicIpAddress")


def _lets_ssh_in(rule):
    sources = ipaddress.ip_network(rule.ip_range.get("CidrIp", "0.0.0.0/32"), strict=False)
    covers = rule.ip_protocol == "-1" or (rule.ip_protocol == "tcp" and int(rule.from_port) <= 22 <= int(rule.to_port))
    return covers and ipaddress.ip_address("127.0.0.1") in sources
