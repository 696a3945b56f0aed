"""Buckets and EC2 get their keys from botocore's chain. Every address here is on loopback."""

import asyncio
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qs, urlsplit

import pytest

from jupyter_gpuext.hub.checkpoints.away_copies import AwayCopies
from jupyter_gpuext.hub.checkpoints.buckets import Bucket, Buckets
from jupyter_gpuext.model.errors import BadKey
from jupyter_gpuext.model.stores import parse_store
from jupyter_gpuext.providers.clouds.aws import credentials as aws_credentials
from jupyter_gpuext.providers.endpoints import Offline
from tests.support.clouds.api.listener import Reply
from tests.support.clouds.api.service import Service, route
from tests.support.harness import only
from tests.support.waiting import until

HERE, ADDRESS = "http://127.0.0.1:9", parse_store("s3://work")
#: Each run gives the next key, which botocore takes to be about to expire.
HELPER = """
import datetime, json, pathlib, sys
runs = pathlib.Path(sys.argv[0] + ".runs")
runs.write_text(runs.read_text() + "x" if runs.exists() else "x")
soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=5)
keys = {"AccessKeyId": runs.read_text(), "SecretAccessKey": "s", "SessionToken": "t"}
print(json.dumps({"Version": 1, "Expiration": soon.isoformat(), **keys}))
"""


@pytest.fixture(autouse=True)
def no_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def profile(home, text):
    (home / ".aws").mkdir(parents=True, exist_ok=True)
    (home / ".aws" / "config").write_text(text)
    return {"HOME": str(home), "GPUEXT_OFFLINE": "1"}


def signed(bucket):
    """The address's host, key id, region and token."""
    url = urlsplit(asyncio.run(bucket.sign("PUT", ["a" * 64]))["a" * 64])
    query = {name: value for name, (value,) in parse_qs(url.query).items()}
    key, _, region, *_ = query["X-Amz-Credential"].split("/")
    return url.netloc, key, region, query.get("X-Amz-Security-Token")


def test_a_helpers_keys_are_renewed_and_the_profile_names_the_endpoint_and_region(tmp_path):
    (helper := tmp_path / "helper.py").write_text(HELPER)
    lines = f"credential_process = {sys.executable} {helper}\nendpoint_url = {HERE}\nregion = eu-west-1\n"
    bucket = Bucket(ADDRESS, "one", profile(tmp_path, f"[profile p]\n{lines}") | {"AWS_PROFILE": "p"})
    host, first, region, token = signed(bucket)
    assert (host, region, token) == ("127.0.0.1:9", "eu-west-1", "t")
    until(lambda: len(signed(bucket)[1]) > len(first))


def test_a_helper_that_waits_does_not_hold_up_the_hub(tmp_path):
    environ = profile(tmp_path, "[default]\nregion = eu-west-1\n")
    with ThreadPoolExecutor(1) as other, aws_credentials.making:  # as while a helper waits for a fingerprint
        assert other.submit(aws_credentials.region_of, environ).result(30) == "eu-west-1"


def test_new_keys_do_not_get_the_old_token_and_an_edited_file_is_read_again(tmp_path):
    buckets, environ = Buckets("one", AwayCopies()), profile(tmp_path, "") | {"AWS_ENDPOINT_URL": HERE}
    buckets.use_keys(environ | {"AWS_ACCESS_KEY_ID": "old", "AWS_SECRET_ACCESS_KEY": "s", "AWS_SESSION_TOKEN": "t"})
    buckets.use_keys(environ)
    assert signed(buckets.at(ADDRESS))[1::2] == ("old", "t")
    buckets.use_keys(environ | {"AWS_ACCESS_KEY_ID": "new", "AWS_SECRET_ACCESS_KEY": "s"})
    assert signed(buckets.at(ADDRESS))[1::2] == ("new", None)
    buckets.use_keys(environ | {"AWS_PROFILE": "p"})
    for key in ("pasted", "again"):
        profile(tmp_path, f"[profile p]\naws_access_key_id = {key}\naws_secret_access_key = s\n")
        until(lambda: signed(buckets.at(ADDRESS))[1] == key)  # noqa: B023


class SignOn(Service):
    """The two requests that turn a sign-on, or a role, into keys."""

    name = "sign-on"
    LATER = datetime.now(timezone.utc) + timedelta(hours=8)

    @route("GET", "/federation/credentials", "auth")
    def sso(self, request):
        keys = {"accessKeyId": "from-sso", "secretAccessKey": "s", "sessionToken": "t"}
        return {"roleCredentials": keys | {"expiration": int(self.LATER.timestamp() * 1000)}}

    def find_handler(self, request):
        keys = "<AccessKeyId>from-role</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
        result = f"<Credentials>{keys}<Expiration>{self.LATER.isoformat()}</Expiration></Credentials>"
        body = f"<AssumeRoleResponse><AssumeRoleResult>{result}</AssumeRoleResult></AssumeRoleResponse>"
        respond = super().find_handler(request)
        return (lambda: Reply(200, body.encode())) if request.method == "POST" else respond


def test_a_sign_on_and_a_role_give_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    token = {"accessToken": "a", "expiresAt": SignOn.LATER.isoformat()}
    (tmp_path / f"{hashlib.sha1(HERE.encode()).hexdigest()}.json").write_text(json.dumps(token))
    service = SignOn()
    try:
        sso = f"sso_start_url = {HERE}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n"
        role = "role_arn = arn:aws:iam::123456789012:role/r\nsource_profile = sso\nregion = us-east-1\n"
        here = f"endpoint_url = {service.url}\n"
        text = f"[profile sso]\n{sso}{here}[profile role]\n{role}{here}[profile out]\n{role}"
        environ = profile(tmp_path, text) | {"AWS_ENDPOINT_URL_S3": HERE}
        with pytest.raises(Offline):
            signed(Bucket(ADDRESS, "one", environ | {"AWS_PROFILE": "out"}))
        for name in ("sso", "role"):
            assert signed(Bucket(ADDRESS, "one", environ | {"AWS_PROFILE": name}))[1] == f"from-{name}"
    finally:
        service.close()


KEYS = "[profile keys]\naws_access_key_id = a\naws_secret_access_key = b\n"


@only("aws")
@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("credential_process = no-such-helper", "no-such-helper: No such file.*Install that"),
        ("credential_process = echo hunter2", "printed something else than keys"),
        (f"role_arn = arn:aws:iam::123456789012:role/r\nsource_profile = keys\nmfa_serial = 1\n{KEYS}", "MFA code"),
        (f"sso_start_url = {HERE}\nsso_region = r\nsso_account_id = 1\nsso_role_name = r", "aws sso login"),
    ],
)
def test_a_profile_that_gives_no_keys_says_why_and_sends_nothing(harness, lines, said):
    environ = {name: value for name, value in harness.environ.items() if name not in harness.sim.key_env}
    harness.access = replace(harness.access, environ=environ | profile(harness.root / "home", f"[default]\n{lines}\n"))
    with pytest.raises(BadKey, match=said) as refusal:
        harness.do("check_key")
    assert "hunter2" not in str(refusal.value) and not harness.sim.requests


@only("aws")
def test_ec2_is_asked_in_the_profiles_region(harness):
    key, secret = harness.sim.key.split(":")
    text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\nregion = eu-west-1\n"
    environ = {name: value for name, value in harness.environ.items() if name not in harness.sim.key_env}
    harness.access, harness.sim.regions = (
        replace(harness.access, environ=environ | profile(harness.root, text)),
        ["eu-west-1"],
    )
    assert harness.do("check_key") == "1 regions enabled"
