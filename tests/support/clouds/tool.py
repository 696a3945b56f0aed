"""A cloud's command-line tool, for the `command` provider. It drives the simulator of Lambda.

tool.py URL KEY_FILE create NAME TYPE REGION PUBLIC_KEY_FILE | address NAME PORT | list | destroy NAME
"""

import json
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener


def call(method, path, body=None):
    headers = {"Authorization": f"Bearer {Path(sys.argv[2]).read_text()}", "Content-Type": "application/json"}
    request = Request(sys.argv[1] + path, body and json.dumps(body).encode(), headers, method=method)
    with build_opener(ProxyHandler({})).open(request) as reply:
        return json.load(reply)["data"]


def machines(name=None):
    return [
        row for row in call("GET", "/instances") if row["status"] != "terminating" and name in (None, row.get("name"))
    ]


def create(name, kind, region, key_file):
    key = call("POST", "/ssh-keys", {"name": name, "public_key": Path(key_file).read_text().strip()})
    try:
        wanted = {"name": name, "instance_type_name": kind, "region_name": region, "ssh_key_names": [name]}
        call("POST", "/instance-operations/launch", wanted)
    finally:
        call("DELETE", f"/ssh-keys/{key['id']}")


def address(name, port):
    print("".join(f"ubuntu@{row['ip']}:{port}" for row in machines(name) if "ip" in row))


def destroy(name):
    call("POST", "/instance-operations/terminate", {"instance_ids": [row["id"] for row in machines(name)]})


if __name__ == "__main__":
    verbs = {"create": create, "address": address, "destroy": destroy, "list": lambda: print(json.dumps(machines()))}
    try:
        verbs[sys.argv[3]](*sys.argv[4:])
    except HTTPError as error:
        sys.exit(error.read().decode())
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"tool: {error!r}")
