"""Reaching a box from the laptop: forwarded ports, `shell`, and plain ssh and scp."""

import os
import random
import socket
import subprocess

import httpx
import pexpect
import pytest

from tests.support import web
from tests.support.laptop import BIN
from tests.support.sshd import listens
from tests.support.waiting import PATIENCE_S, until

SERVE = """import subprocess
server = subprocess.Popen("python -m http.server -b 127.0.0.1 {}".split(), stderr=subprocess.DEVNULL)"""


def low_port():
    """Under those that the system hands out, with room after it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        if not any(listens(port + step) for step in range(4)):
            return port


def fetch(port, path):
    def attempt():
        try:
            return web.get(f"http://127.0.0.1:{port}/{path}").content
        except httpx.TransportError:
            return None

    return until(attempt)


def test_a_port_that_a_cell_opens_is_forwarded(laptop, host):
    """The box is this machine, so the same port is taken here, and the next one is used."""
    content, port = os.urandom(3 << 20), low_port()
    (laptop.folder / "big").write_bytes(content)
    kernel = laptop.attached(host.target)
    started = kernel.run(SERVE.format(port))
    (forward,) = until(lambda: laptop.session().forwards)
    assert (forward.port, forward.local) == (port, port + 1) and fetch(port + 1, "big") == content
    assert f"http://localhost:{port + 1}" in started.stderr + kernel.run("pass").stderr
    addresses = {one.laddr.ip for one in laptop.hub.net_connections() if one.status == "LISTEN"}
    assert addresses <= {"127.0.0.1", "::1"}

    with socket.create_connection(("127.0.0.1", port + 1)) as visit:
        visit.sendall(b"GET /big HTTP/1.0\r\n\r\n")
        received = visit.recv(100)
        host.link.cut()
        received += visit.makefile("rb").read()
    assert received.endswith(content)
    kernel.run("server.kill(); server.wait(); del server")
    until(lambda: not listens(port + 1))


@pytest.mark.slow
def test_a_forward_outlives_the_box_and_the_hub(laptop, host):
    port, wanted = low_port(), low_port()
    (laptop.folder / "page").write_text("hello")
    kernel = laptop.attached(host.target)
    assert (
        "is not a port" in kernel.fail("%gpu forward web").error
        and "1 to 65535" in kernel.fail("%gpu forward 70000").error
    )
    with socket.create_server(("127.0.0.1", wanted)):
        assert f"localhost:{wanted + 1}, as {wanted} is not free" in kernel.run(f"%gpu forward {port}:{wanted}").stdout
    kernel.run("%gpu sleep")
    with pytest.raises(httpx.TransportError):
        web.get(f"http://127.0.0.1:{wanted + 1}")
    assert laptop.session().state == "asleep"
    laptop.cli("hub", "stop")
    kernel.run(SERVE.format(port))
    assert fetch(wanted + 1, "page") == b"hello"
    kernel.run("%gpu down")
    assert not listens(wanted + 1)


def test_a_command_runs_in_the_folder_and_the_environment(laptop):
    laptop.cli("attach", "local", "--secret", "TOKEN", TOKEN="abc")
    laptop.cli("sleep")
    (laptop.folder / "in.txt").write_text("saved just now")
    code = "import os, sys; print(open('in.txt').read(), os.environ['TOKEN'], sys.stdin.read(), sys.prefix)"
    code += "; open('out.txt', 'w').write('x'); sys.exit('went wrong')"
    done = laptop.cli("shell", "--", "python", "-c", code, typed="piped", status=1)
    assert done.stdout == f"saved just now abc piped {laptop.boxes()[0]}/env\n" and "went wrong" in done.stderr
    assert (laptop.folder / "out.txt").exists()
    job = "(until [ -e go ]; do sleep 0.1; done; head -c 5000000 /dev/zero; touch finished) & exit 42"
    laptop.cli("shell", "--", job, status=42)
    (laptop.folder / "go").touch()
    until((laptop.folder / "finished").exists, what="a job that prints after its command has returned")

    quiet = laptop.spawn("shell", "--", "touch began; until [ -e end ]; do sleep 0.5; done; sleep 4; echo whole")
    until((laptop.folder / "began").exists)
    laptop.cli("set", "--idle", "2s")
    (laptop.folder / "end").touch()
    assert quiet.communicate(timeout=100)[0] == "whole\n"


@pytest.mark.slow
def test_a_terminal_that_resizes_and_outlives_a_dropped_link(laptop, host):
    laptop.cli("attach", *host.target.split())
    options = {"cwd": laptop.folder, "env": laptop.env | {"TERM": "vt100"}, "timeout": PATIENCE_S, "encoding": "utf-8"}
    terminal = pexpect.spawn(str(BIN / "gpuext"), ["shell"], dimensions=(24, 80), **options)
    terminal.sendline("kept=$(stty size); echo $TERM:$kept:${PWD##*/}")
    terminal.expect("vt100:24 80:project")
    terminal.setwinsize(40, 132)
    terminal.sendline("until [ \"$(stty size)\" = '40 132' ]; do sleep 0.1; done; echo re''sized; sleep 1000")
    terminal.expect("resized")
    host.link.cut()
    until(
        lambda: (
            (
                terminal.sendintr(),
                terminal.sendline('echo "still:$kept"'),
                terminal.expect(["still:24 80", pexpect.TIMEOUT], 2),
            )[-1]
            == 0
        )
    )
    terminal.sendline("exit 7")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 7


@pytest.mark.slow
def test_ssh_and_scp_reach_the_box_by_name(laptop, tmp_path):
    tools = BIN.parents[1] / ".tools/usr/lib/openssh"
    laptop.cli("attach", "local", "--name", "My.Run", PATH=f"{laptop.env['PATH']}:{tools}")
    (info,) = laptop.json("status")
    host, port, content = info["ssh_host"], low_port(), os.urandom(5 << 20)

    def run(program, *words, status=0):
        line = [program, "-F", info["ssh_config"], *map(str, words)]
        done = subprocess.run(
            line, env=laptop.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    (tmp_path / "sent").write_bytes(content)
    laptop.kill_hub()
    laptop.cli("wake")
    run("scp", tmp_path / "sent", f"{host}:copy")
    run("scp", "-O", f"{host}:copy", tmp_path / "back")
    assert host == "gpuext-my.run" and (tmp_path / "back").read_bytes() == content

    line = [
        "ssh",
        "-F",
        info["ssh_config"],
        "-L",
        f"{port + 1}:localhost:{port}",
        host,
        f"python -m http.server -b 127.0.0.1 {port}",
    ]
    with subprocess.Popen(line, env=laptop.env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as tunnel:
        assert fetch(port + 1, "copy") == content
        tunnel.kill()
    until(lambda: not listens(port), what="the hang-up to end the command")
    assert "Permission denied" in run("ssh", "-o", "PubkeyAuthentication=no", host, "true", status=255)
    laptop.cli("sleep")
    assert "gpuext wake My.Run" in run("ssh", host, "true", status=255) and not laptop.boxes()
