"""Send a hub good requests and frames that were damaged at random.

`python -m tests.hub.api.fuzz [COUNT]` is the long run.

No value names a host or a port, and a path is in the test's folder or relative to the hub's, which is in there too.
"""

import asyncio
import contextlib
import copy
import io
import json
import random
import struct
import sys
import tempfile
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import msgspec
from tornado.httpclient import HTTPRequest
from tornado.websocket import WebSocketClosedError, websocket_connect

from jupyter_gpuext.client import running_hub
from jupyter_gpuext.hub.api.routes import ROUTES
from jupyter_gpuext.model import api
from jupyter_gpuext.protocol import CLIENT_VERSION
from jupyter_gpuext.protocol.frames import decode, encode
from jupyter_gpuext.settings import SETTINGS
from tests.conftest import new_laptop
from tests.support import web
from tests.support.clouds import Clouds, Stock
from tests.support.waiting import PATIENCE_S

RELAY = "0123456789abcdef"
TEXTS = ["", " ", "\0", "a\0b", "\n", "\x1b[2J", "-", "*", "[z-a]", "=", "%", "0", "-1", "nan", "1e999", "٣", "İ", "😀"]
TEXTS += ["off", "local", "A100", "a" * 300, "a" * 70_000, "9" * 5000, "[" * 2000, "\ud800", "a\udcffb"]
VALUES = [None, True, 0, -1, 0.5, 65536, 2**63, -(2**64), 1e308, [], {}, [[]], [None], ["a", 1], {"a": {}}, {"": ""}]
#: JSON that `json.dumps` would not write, and what is no JSON.
RAW = [b"NaN", b"-Infinity", b"1e999", b"9" * 5000, b'"\xff"', b'"\0"', b'"\\x"', b"[" * 5000, b"'a'"]
RAW += [b"[" * depth + b"]" * depth for depth in (900, 100_000)] + [b'{"a":' * 900 + b"1" + b"}" * 900]
IN_URL = [quote(text[:5000], safe="", errors="surrogatepass") for text in TEXTS] + ["%ff", "%", "a%2Fb", "a&a=b"]
#: A good request to one of these takes the box away, so they wait until the session has ended.
ENDING = ("sleep", "drill", "detach", "down", "run")
#: A simulated cloud's answer to a damaged key or a price list that it lacks, which is no fault of the request's form.
OF_PROVIDERS = ("BadKey", "Unreachable")


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
        yield value, key
        yield from slots(value[key])


def to_json(value):
    if isinstance(value, dict):
        return b"{%s}" % b",".join(b"%s:%s" % (to_json(key), to_json(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return b"[%s]" % b",".join(map(to_json, value))
    return value if isinstance(value, bytes) else json.dumps(value).encode()


class Fuzzer:
    def __init__(self, laptop, clouds, seed):
        self._laptop, self._chance, self.counts = laptop, random.Random(seed), Counter()
        self._pinned = {**clouds.urls, "GPUEXT_OFFLINE": "1"}
        self._keys = {**clouds["vast"].key_env, "HOME": str(laptop.user_home)}
        self._key, folder = clouds["vast"].key, laptop.folder
        (folder / "file").touch()
        (laptop.root / "loop").symlink_to("loop")
        self._texts = TEXTS + [str(path) for path in (folder / "file", folder / ("a" * 300), laptop.root / "loop")]
        self._texts += [f"{folder}/\0", f"{folder}/{'a' * 300}/b", f"{folder}/{'a/' * 3000}", str(laptop.home.state)]
        self.hub = running_hub(laptop.home)

    def attach_request(self):
        laptop, version = self._laptop, f"{sys.version_info[0]}.{sys.version_info[1]}"
        context = api.ClientContext(sys.executable, version, dict(laptop.env), {"torch": "2.5.1+cu121"})
        folder = str(laptop.folder)
        return api.AttachRequest(folder, context, folder, target="local", relay=RELAY, provider_environ=self._pinned)

    def damaged(self, sample):
        chance, value = self._chance, copy.deepcopy(sample)
        for _ in range(chance.choice([0, 1, 1, 1, 1, 2])):
            if not (places := list(slots(value))):
                break
            holder, key = chance.choice(places)
            is_text = isinstance(holder[key], str) or holder[key] is None
            if (way := chance.random()) < 0.1:
                old = holder.pop(key)
                if isinstance(holder, dict) and way < 0.05:
                    holder[chance.choice(TEXTS)] = old
            else:
                choices = chance.choice([VALUES, RAW, *[self._texts] * (6 if is_text else 1)])
                holder[key] = copy.deepcopy(chance.choice(choices))
        return value

    def cut(self, data):
        """Now and then, something that is no JSON object. Never no bytes, which stand for all the defaults."""
        way = self._chance.random()
        if way < 0.05:
            return data[: self._chance.randrange(1, len(data))]
        return self._chance.choice([*RAW[:-1], b"null", b"[]", b"\xff\xfe{\0}\0"]) if way < 0.1 else data

    def body(self, route):
        fields = self.damaged(self._sample(route.takes))
        if isinstance(environ := fields.get("provider_environ", {}), dict):
            fields["provider_environ"] = environ | self._pinned
        return self.cut(to_json(fields | {"dry_run": True, "yes": False}))

    def url(self, route):
        chance, good = self._chance, {"session": "project", "provider": "vast", "last": "1d", "buy": "500", "all": "1"}

        def value(name, odds):
            return chance.choice(IN_URL) if chance.random() < odds else good.get(name, "a")

        odds = 0.1 if route.takes else 0.5
        path = route.path.format(**{name: value(name, odds) for name in ("session", "provider", "prompt")})
        return path + "?" + "&".join(f"{name}={value(name, 0.5)}" for name in route.query if chance.random() < 0.7)

    def requests(self, routes, count):
        with web.client(base_url=self.hub.url(""), headers=self.hub.headers) as http:
            for route in routes * count:
                url, body = self.url(route), self.body(route) if route.takes else None
                reply = http.request(route.method, url, content=body)
                self._judge(reply, f"{route.method} {url[:200]} {shortened(body)}")

    async def frames(self, count):
        hello = {"kind": "hello", "protocol": CLIENT_VERSION, "relay": RELAY, "cursors": {"0123abcd": 1}}
        hello |= {"environ": {"SSH_AUTH_SOCK": "agent"}, "secrets": {"TOKEN": "value"}}
        for number in range(count):
            sample = self._chance.choice([hello, hello, *frame_samples(f"request-{number}")])
            head = self.cut(to_json(self.damaged(sample)))
            frame = struct.pack("!II", len(head), 2) + head + b"ab"
            frame = self._chance.choice([*[frame] * 20, frame[:-1], frame[:5], head.decode(errors="replace")])
            code, reason = await self._converse([encode(hello)] * (sample is not hello) + [frame])
            assert code in (None, 1000) or (code == 1007 and reason), (shortened(head), code, reason)
            self.counts["frames refused" if code == 1007 else "frames taken"] += 1
            self._check_log(shortened(head))

    async def _converse(self, messages):
        """A `hello` of another release ends it, once all before that has been read."""
        request = HTTPRequest(self.hub.url("/sessions/project/cells", "ws"), headers=self.hub.headers)
        with contextlib.closing(await websocket_connect(request)) as socket:
            with contextlib.suppress(WebSocketClosedError):
                for message in [*messages, encode({"kind": "hello", "protocol": 0})]:
                    await socket.write_message(message, binary=isinstance(message, bytes))
            while data := await asyncio.wait_for(socket.read_message(), PATIENCE_S):
                assert "kind" in decode(data).head
            return socket.close_code, socket.close_reason

    def _judge(self, reply, request):
        told = f"{request}\ngot {reply.status_code} {reply.text[:500]}"
        assert reply.headers.get("Content-Type") == "application/json", told
        if reply.is_error:
            error = msgspec.json.decode(reply.content, type=api.ErrorInfo)
            is_a_providers = reply.status_code == 502 and error.kind in OF_PROVIDERS
            assert reply.is_client_error or is_a_providers, told
            assert len(error.message) > 20, told
        self.counts["requests refused" if reply.is_error else "requests taken"] += 1
        self._check_log(request)

    def _check_log(self, cause):
        log = self._laptop.home.hub_log.read_text()
        assert "Traceback" not in log, f"{cause}\n{log[-3000:]}"

    def _sample(self, kind):
        chance, folder = self._chance, str(self._laptop.folder)
        setting = chance.choice(list(SETTINGS))
        cell = {"cell_type": "code", "metadata": {"gpuext_code": "1"}, "source": ["1"]}
        context = api.ClientContext(sys.executable, "3.12", {"HOME": self._keys["HOME"]}, {"torch": "2.5.1+cu121"})
        choices = {
            "provider_environ": [self._keys],
            "context": [context],
            "environ": [{"SSH_AUTH_SOCK": "agent"}],
            "secrets": [{"TOKEN": "value"}],
            "options": [{"budget": "5"}, {setting: SETTINGS[setting].default_text}, {setting: chance.choice(TEXTS)}],
            "target": ["local", "H100"],
            "gpu": ["H100"],
            "key": [self._key if kind is api.LoginRequest else folder],
            "default_folder": [folder],
            "folder": [folder, None],
            "notebook": [to_json(self.damaged({"cells": [cell]})).decode(errors="replace")],
            "output": [f"{folder}/out.ipynb"],
            "parcel": [None if kind is api.AttachRequest else "0" * 16],
            "names": [["x"]],
            "paths": [["file"]],
            "restore": [True, False],
            "port": [6006],  # on a local box, with no other port named here, nothing is opened for it
            "value": ["yes"],
        }
        fields = kind.__dataclass_fields__
        return msgspec.to_builtins(kind(**{name: chance.choice(choices[name]) for name in choices if name in fields}))


def frame_samples(request):
    header = {"msg_id": request, "msg_type": "execute_request", "session": "a", "username": "", "version": "5.3"}
    cell = {"kind": "request", "header": header, "metadata": {"gpuext_count": 1}, "sizes": [2]}
    return [
        {**cell, "content": {"code": "1", "silent": False, "store_history": True}},
        {**cell, "header": {**header, "msg_type": "kernel_info_request"}, "content": {}},
        {"kind": "ack", "journal": "0123abcd", "seq": 1},
        {"kind": "interrupt", "id": "a", "token": "b"},
        {"kind": "answer", "question": "a", "value": "b"},
        {"kind": "prompt_answer", "prompt": "a", "value": "yes"},
        {"kind": "replay"},
    ]


def shortened(data):
    return b",".join(part[:80] for part in (data or b"").split(b",")[:100] if b"GPUEXT_" not in part)


def fuzz(root, seed, count):
    """`count` requests to each route, with a box and then without, and ten times as many frames."""
    with Clouds(root / "clouds") as clouds, new_laptop(root) as laptop:
        clouds["vast"].stock(Stock("H100", "2.50"))
        laptop.env |= clouds.urls
        laptop.cli("hub", "start")
        fuzzer = Fuzzer(laptop, clouds, seed)
        box = laptop.client.attach(fuzzer.attach_request(), lambda event: None).session.box_id
        routes = [route for route in ROUTES if route.path != "/hub/stop"]  # which reads nothing
        fuzzer.requests([route for route in routes if not route.path.endswith(ENDING)], count)
        asyncio.run(fuzzer.frames(10 * count))
        assert laptop.session().box_id == box
        laptop.client.act("project", "down", api.Action(yes=True), lambda event: None)
        fuzzer.requests([route for route in routes if "{session}" in route.path], count)
        assert laptop.client.sessions() == [] and laptop.hub.pid == fuzzer.hub.pid
        assert [cloud.name for cloud in clouds if cloud.instances] == []
    return fuzzer.counts


if __name__ == "__main__":
    # The laptop prints its logs as it closes, which here have a line for each refusal.
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        counts = fuzz(Path(scratch).resolve(), 1, int(sys.argv[1]) if sys.argv[1:] else 300)
    print("the hub:", ", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())))
