"""The hub as a server: who may talk to it, and what it promises."""

import asyncio
import contextlib
import json
import re
import sqlite3
import stat
import subprocess

import jsonschema
import openapi_spec_validator
import pytest
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from jupyter_gpuext.client import running_hub
from jupyter_gpuext.hub.api.openapi import document
from jupyter_gpuext.model.api import MAX_REQUEST_BYTES
from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.protocol import from_client
from jupyter_gpuext.protocol.frames import decode, encode
from tests.conftest import new_laptop
from tests.support import web
from tests.support.laptop import BIN
from tests.support.sshd import free_port, listens
from tests.support.waiting import until

from .fuzz import fuzz

OPERATIONS = [
    (method, re.sub(r"{\w+}", "project", path)) for path, item in document()["paths"].items() for method in item
]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with new_laptop(tmp_path_factory.mktemp("api")) as laptop:
        (laptop.user_home / ".jupyter").mkdir()
        (laptop.user_home / ".jupyter/jupyter_server_config.json").write_text(
            json.dumps({"ServerApp": {"ip": "0.0.0.0"}, "IdentityProvider": {"token": ""}})
        )
        laptop.cli("attach", "local")
        yield laptop


@pytest.fixture
def hub(machine):
    return running_hub(machine.home)


@pytest.fixture
def http(hub):
    with web.client(base_url=hub.url(""), headers=hub.headers) as client:
        yield client


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
@pytest.mark.parametrize("headers", [{}, {"Authorization": "token wrong"}], ids=["no token", "wrong token"])
def test_every_route_needs_the_token(hub, method, path, headers):
    assert web.request(method, hub.url(path), headers=headers).status_code == 403


def test_the_websocket_needs_the_token_and_a_relay_that_attached(hub):
    async def greet(headers):
        socket = await websocket_connect(HTTPRequest(hub.url("/sessions/project/cells", "ws"), headers=headers))
        await socket.write_message(
            encode({"kind": "hello", "protocol": 1, "relay": "0" * 16, "cursors": {}}), binary=True
        )
        with contextlib.closing(socket):
            return decode(await socket.read_message()).head["kind"]

    with pytest.raises(HTTPClientError, match="403"):
        asyncio.run(greet({}))
    assert asyncio.run(greet(hub.headers)) == "dismissed"


def test_it_listens_on_loopback_only_and_serves_nothing_else(machine, hub):
    assert {c.laddr.ip for c in machine.hub.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    for path in ("api/kernels", "api/contents", "files/hub.json"):
        assert web.get(f"http://127.0.0.1:{hub.port}/{path}", headers=hub.headers).status_code == 404
    assert web.get(hub.url("/hub"), headers={**hub.headers, "Host": "evil.example"}).status_code == 403


def test_the_agent_opens_no_tcp_port(machine):
    assert machine.box_kernel().parent().net_connections("inet") == []


def test_state_is_private_and_the_token_is_in_one_file(machine, hub, http):
    http.get("/sessions/absent")
    own = [path for path in (machine.home.state, *machine.home.state.rglob("*")) if "providers" not in path.parts]
    assert [path for path in own if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert [path.name for path in own if path.is_file() and hub.token.encode() in path.read_bytes()] == ["hub.json"]
    assert hub.token not in " ".join(machine.hub.cmdline())


def test_replies_match_the_openapi_document(http):
    spec = http.get("/openapi.json").json()
    openapi_spec_validator.validate(spec)
    calls = [
        ("get", path) for path in ("/hub", "/sessions", "/sessions/{session}", "/sessions/{session}/logs", "/prompts")
    ]
    calls += [("post", "/sessions/{session}/checkpoint"), ("get", "/sessions/{session}/checkpoints")]
    for method, path in calls:
        schema = spec["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(http.request(method, path.format(session="project")).json(), {**schema, **spec})


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/sessions", b"{", 400),
        ("/sessions", b'{"key": 1}', 400),
        ("/sessions/project/set", b'{"options": {"idle": "soon"}}', 400),
        ("/sessions/project/set", b'{"options": {"identity": "x"}}', 400),
        ("/sessions/project/push", b'{"parcel": "../sessions"}', 400),
        ("/sessions/project/restore", b'{"checkpoint": "../../hub.json"}', 404),
        ("/sessions/absent/sleep", b"", 404),
        ("/prompts/absent", b'{"value": "yes"}', 404),
        ("/hub", b"", 405),
        ("/sessions//sleep", b"", 404),
        ("/sessions/%ff/sleep", b"", 400),
        ("/providers", rb'{"provider_environ": {"GPUEXT_OFFLINE": "1", "HOME": "\u0000"}}', 400),
        ("/sessions/project/set", b" " * (MAX_REQUEST_BYTES + 1), 413),
    ],
    ids=lambda value: value[:40].decode() if isinstance(value, bytes) else None,
)
def test_a_bad_request_gets_json(http, path, body, status):
    response = http.post(path, content=body)
    assert (response.status_code, response.json().keys()) == (status, {"kind", "message", "code", "hint"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sizes": [1]}, "do not fit"),
        ({"content": {}}, "code"),
        ({"metadata": {"gpuext_count": 2**40}}, "gpuext_count"),
        ({"header": {"msg_id": "a", "msg_type": "execute_request"}}, "version"),
        ({"header": {"msg_id": "\ud800", "msg_type": "execute_request", "version": "5.3"}}, "surrogates"),
    ],
)
def test_a_request_that_the_box_would_never_answer_is_refused(change, cause):
    header = {"msg_id": "a", "msg_type": "execute_request", "version": "5.3"}
    head = {"kind": "request", "header": header, "metadata": {}, "content": {"code": "1"}}
    from_client.read(encode(head))
    with pytest.raises(ProtocolError, match=cause):
        from_client.read(encode(head | change))


def test_a_backslash_before_u0000_is_no_zero_byte(http):
    assert "The trash has no" in http.post("/sessions/project/trash", json={"paths": [r"\u0000"]}).json()["message"]


def test_a_run_that_is_no_notebook_gets_no_box(machine, http):
    assert http.post("/sessions/project/sleep").is_success
    reply = http.post("/sessions/project/run", json={"notebook": "[]", "output": str(machine.folder / "out.ipynb")})
    assert (reply.status_code, machine.session().state) == (400, "asleep")
    assert http.post("/sessions/project/wake").is_success


@pytest.mark.slow
def test_damaged_requests_and_frames_are_taken_or_refused_with_the_cause(namespaces, tmp_path):
    assert len(fuzz(tmp_path.resolve(), 0, 6)) == 4, "some of each were taken, and some refused"


def states_until(lines, last):
    states = []
    for event in (json.loads(line[6:]) for line in lines if line.startswith("data: ")):
        states += [event["state"]] * (event["type"] == "state")
        if states[-1:] == [last]:
            break
    return states


def test_the_event_stream_tells_each_change_of_state(http):
    with http.stream("GET", "/events") as events:
        assert events.headers["Content-Type"] == "text/event-stream"
        http.post("/sessions/project/sleep")
        http.post("/sessions/project/wake")
        assert states_until(events.iter_lines(), "ready") == ["releasing", "asleep", "starting", "ready"]


def test_jupyters_own_server_forwards_to_the_hub(machine, hub):
    port, mine = free_port(), {"Authorization": "token mine"}
    options = [
        f"--port={port}",
        "--ip=127.0.0.1",
        "--allow-root",
        "--ServerApp.base_url=/user/me/",
        "--IdentityProvider.token=mine",
    ]
    with subprocess.Popen([BIN / "jupyter-server", *options], cwd=machine.folder, env=machine.env) as server:
        try:
            until(lambda: listens(port))
            with web.client(base_url=f"http://127.0.0.1:{port}/user/me/gpuext/api") as lab:
                assert [lab.request(method, "/sessions").status_code for method in ("GET", "POST")] == [403, 403]
                assert lab.get("/hub", headers=mine).json()["pid"] == hub.pid
                assert lab.get("/sessions/absent", headers=mine).status_code == 404
                with lab.stream("GET", "/events", headers=mine) as events:
                    reply = lab.post("/sessions/project/sleep", headers=mine)
                    assert states_until(events.iter_lines(), "asleep") == ["releasing", "asleep"]
                assert hub.token not in reply.text + str(reply.headers)
        finally:
            server.kill()


@pytest.mark.slow
def test_many_clients_at_once_start_one_hub(laptop):
    clients = [laptop.spawn("status", "absent") for _ in range(5)]
    assert all("There is no session" in client.communicate()[1] for client in clients)
    assert laptop.hubs() == [laptop.hub]


@pytest.mark.slow
@pytest.mark.parametrize(("content", "expected"), [("newer", "format version 99"), ("noise", "Move it aside")])
def test_a_ledger_that_cannot_be_read_is_left_alone(laptop, content, expected):
    laptop.home.create()
    with contextlib.closing(sqlite3.connect(laptop.home.ledger)) as database:
        database.execute("PRAGMA user_version = 99")
    if content == "noise":
        laptop.home.ledger.write_text("noise" * 100)
    before = laptop.home.ledger.read_bytes()
    assert expected in laptop.refused("status")
    assert laptop.home.ledger.read_bytes() == before
