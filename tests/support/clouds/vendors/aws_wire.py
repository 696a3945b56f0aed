"""How EC2 and STS talk: signed forms in, XML out."""

import hashlib
import hmac
import re
from typing import NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.clouds.api.listener import Refusal, Reply

XML = {"Content-Type": "text/xml;charset=UTF-8"}
NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15"
AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\d+)/([^/]+)/(\w+)/aws4_request, ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


class Signature(NamedTuple):
    key_id: str = ""
    day: str = ""
    region: str = ""
    service: str = "ec2"
    headers: str = ""
    digest: str = ""


def signature_of(request):
    match = AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    return Signature(*match.groups()) if match else Signature()


def is_signed_with(request, secret):
    """Signature Version 4, for a form that is posted with no query string."""
    signature = signature_of(request)
    scope = (signature.day, signature.region, signature.service, "aws4_request")
    headers = "".join(f"{name}:{request.headers.get(name, '').strip()}\n" for name in signature.headers.split(";"))
    canonical = "\n".join((request.method, request.path, "", headers, signature.headers, _sha256(request.raw)))
    date = request.headers.get("X-Amz-Date", "")
    key = f"AWS4{secret}".encode()
    for part in (*scope, "\n".join(("AWS4-HMAC-SHA256", date, "/".join(scope), _sha256(canonical.encode())))):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature.digest


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def values(form, pattern):
    """The values of the form's fields whose names match, where N stands for any index."""
    pattern = re.escape(pattern).replace(r"\.N", r"\.\d+")
    return [value for name, value in form.items() if re.fullmatch(pattern, name)]


def filter_values(form, name):
    prefixes = [
        field[:-5] for field, value in form.items() if re.fullmatch(r"Filter\.\d+\.Name", field) and value == name
    ]
    return [value for prefix in prefixes for value in values(form, f"{prefix}.Value.N")]


def refusal(status, code, message, service="ec2"):
    error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    body = (
        f"<Response><Errors>{error}</Errors></Response>"
        if service == "ec2"
        else f"<ErrorResponse>{error}</ErrorResponse>"
    )
    return Refusal(status, body.encode(), XML)


def parse(data):
    return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", data, count=1))


def put(parent, tag, text):
    """Sets a child's text, or removes the child if there is none to set."""
    for child in parent.findall(tag):
        parent.remove(child)
    if text is not None:
        ElementTree.SubElement(parent, tag).text = str(text)


def listing(action, tag, rows):
    root = ElementTree.Element(f"{action}Response")
    items = ElementTree.SubElement(root, tag)
    for row in rows:
        item = ElementTree.SubElement(items, "item")
        for name, value in row.items():
            put(item, name, value)
    return root


def xml_reply(root):
    root.set("xmlns", NAMESPACE)
    return Reply(200, ElementTree.tostring(root), XML)
