"""Reaching OpenSSH's sshd, with the built-in client and with the system's ssh."""

import asyncio
import contextlib
import getpass
import shlex
import shutil
import subprocess

import asyncssh
import pytest

from jupyter_gpuext.link.ssh import builtin as ssh_builtin
from jupyter_gpuext.link.ssh import system_client as ssh_system
from jupyter_gpuext.link.ssh.common import SshOptions
from jupyter_gpuext.link.transport import run
from jupyter_gpuext.model.errors import AccessDenied, Unreachable, UsageError
from jupyter_gpuext.model.targets import SshAddress
from jupyter_gpuext.system import socket_dir
from tests.support.sshd import Sshd, free_port, keygen
from tests.support.waiting import until


def to_the_end(work):
    """Also waits for the ssh processes that were told to end."""

    async def run_and_wait():
        try:
            return await work
        finally:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=5)

    return asyncio.run(run_and_wait())


class Client:
    def __init__(self, kind, tmp_path):
        self.kind, self.questions, self.answers, self.remembered = kind, [], [], {}
        self.environ = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}

    async def _ask(self, text, kind):
        self.questions.append((text, kind))
        return self.answers.pop(0) if self.answers else None

    async def say(self, config, line="echo hello", identity="", times=1):
        options = SshOptions(self.environ, self._ask, str(config), str(identity))
        if self.kind == "system":
            transport = await ssh_system.connect(SshAddress("box"), options)
        else:
            transport = await ssh_builtin.connect(SshAddress("box"), options, self.remembered)
        with contextlib.closing(transport):
            return "".join([(await run(transport, line)).output for _ in range(times)])

    def __call__(self, *args, **options):
        return to_the_end(self.say(*args, **options))


@pytest.fixture
def sshd(tmp_path):
    """No box runs behind it, so it needs no sandbox."""
    with contextlib.closing(Sshd(tmp_path / "host")) as sshd:
        yield sshd


@pytest.fixture(params=["asyncssh", "system"])
def client(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return Client(request.param, tmp_path)


@pytest.fixture
def ssh_agent():
    path = socket_dir() / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        until(path.exists)
        yield str(path)
        agent.kill()
    shutil.rmtree(path.parent)


@pytest.mark.parametrize(("cipher", "packets"), [("aes128-gcm@openssh.com", 1), ("aes128-cbc", 2)])
def test_only_a_cipher_that_needs_filler_packets_gets_them_and_bulk_data_keeps_its_order(tmp_path, cipher, packets):
    pieces = [bytes([number]) * size for number, size in enumerate([100_000, 1, 9_000, 5, 3_000_000, 2])]

    async def echo(config):
        transport = await ssh_builtin.connect(SshAddress("box"), SshOptions({}, None, str(config)), {})
        with contextlib.closing(transport):
            command, (connection,) = await transport.start("cat"), transport._hops
            before = connection._send_seq
            command.write(b"first")
            assert connection._send_seq - before == packets
            for piece in pieces:
                command.write(piece)
            command.end_input()
            back = b""
            while data := await command.read():
                back += data
            return back

    with contextlib.closing(Sshd(tmp_path, f"Ciphers {cipher}")) as sshd:
        assert to_the_end(echo(sshd.config_file(Ciphers=cipher))) == b"".join([b"first", *pieces])


def test_an_alias_and_one_login_for_many_commands(client, sshd):
    assert client(sshd.config_file(RequestTTY="force", RemoteCommand="tmux"), times=3) == "hello\n" * 3
    assert sshd.logins() == 1 and not client.questions


def test_an_identity_on_the_command_line(client, sshd, tmp_path):
    config = sshd.config_file(IdentityFile=keygen(tmp_path / "wrong"))
    with pytest.raises(AccessDenied, match=r"refused your login.*--identity"):
        client(config)
    assert client(config, identity=sshd.key) == "hello\n"


def test_a_key_in_the_agent_is_used_and_never_forwarded(client, sshd, ssh_agent, tmp_path):
    client.environ["SSH_AUTH_SOCK"] = ssh_agent
    subprocess.run(["ssh-add", "-q", sshd.key], env=client.environ, check=True)
    config = sshd.config_file(IdentityFile=tmp_path / "absent", ForwardAgent="yes")
    assert client(config, "echo [$SSH_AUTH_SOCK]") == "[]\n"


def test_a_passphrase_is_asked_for(client, sshd, tmp_path):
    key = keygen(tmp_path / "locked", "open sesame")
    sshd.authorized.write_text((tmp_path / "locked.pub").read_text())
    client.answers = ["wrong", "open sesame"]
    assert client(sshd.config_file(IdentityFile=key)) == "hello\n"
    assert [kind for _, kind in client.questions] == ["secret", "secret"]
    if client.kind == "asyncssh":
        assert client(sshd.config_file(IdentityFile=key)) == "hello\n" and len(client.questions) == 2


def test_proxy_jump(client, sshd, tmp_path):
    with contextlib.closing(Sshd(tmp_path / "gateway")) as gateway:
        assert client(sshd.config_file(gateway.config("gateway"), ProxyJump="gateway")) == "hello\n"
        assert (gateway.logins(), sshd.logins()) == (1, 1)
        (gateway.root / f"known_hosts_{gateway.port}").write_text(sshd.known_hosts_line(gateway.port))
        with pytest.raises(AccessDenied, match="has changed"):
            client(sshd.root / "ssh_config")


def test_a_new_host_key_needs_consent_and_is_then_known(client, sshd, tmp_path):
    known = tmp_path / "known"
    known.write_text("# comment\nmalformed\n")
    config = sshd.config_file(UserKnownHostsFile=known)
    with pytest.raises(AccessDenied, match="not in known_hosts"):
        client(config)
    assert sshd.logins() == 0
    client.answers = ["yes"]
    assert client(config) == client(config) == "hello\n"
    fingerprint = asyncssh.read_public_key(f"{sshd.host_key}.pub").get_fingerprint()
    assert [(fingerprint in text, kind) for text, kind in client.questions] == [(True, "confirm")] * 2


def test_strict_host_key_checking(client, sshd, tmp_path):
    with pytest.raises(AccessDenied, match="not in known_hosts"):
        client(sshd.config_file(UserKnownHostsFile=tmp_path / "known", StrictHostKeyChecking="yes"))
    assert client(sshd.config_file(UserKnownHostsFile=tmp_path / "known", StrictHostKeyChecking="accept-new"))
    assert not client.questions


def test_hashed_known_hosts(client, sshd):
    config = sshd.config_file()
    subprocess.run(["ssh-keygen", "-H", "-f", sshd.root / f"known_hosts_{sshd.port}"], check=True, capture_output=True)
    assert client(config) == "hello\n" and not client.questions


def test_a_changed_host_key_is_refused_with_a_command_that_works(client, sshd, tmp_path):
    keygen(tmp_path / "old")
    known = tmp_path / "known"
    known.write_text(f"[127.0.0.1]:{sshd.port} {(tmp_path / 'old.pub').read_text()}")
    client.answers = ["yes"]
    with pytest.raises(AccessDenied, match="has changed") as refusal:
        client(sshd.config_file(UserKnownHostsFile=known))
    assert sshd.logins() == 0
    subprocess.run(shlex.split(str(refusal.value).split("`")[1]), check=True, capture_output=True)
    assert known.read_text() == ""


def test_a_closed_port(client, sshd):
    with pytest.raises(Unreachable, match=r"(?i)Cannot reach box: .*connection refused"):
        client(sshd.config_file(port=free_port()))


def test_a_host_that_never_answers(client, sshd):
    async def attempt():
        held = []
        async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as server:
            try:
                await client.say(sshd.config_file(port=server.sockets[0].getsockname()[1], ConnectTimeout=1))
            finally:
                for writer in held:
                    writer.close()

    with pytest.raises(Unreachable, match="Cannot reach box"):
        to_the_end(attempt())


def test_a_broken_ssh_config(client, sshd):
    with pytest.raises(UsageError, match="ssh_config"):
        client(sshd.config_file(Port="many"))


async def say_hello_to(server_class, client, sshd):
    """For passwords and second factors sshd needs PAM and root, so there the server is asyncssh's."""

    def greet(process):
        process.stdout.write(process.command.partition(";")[0].removeprefix("echo ") + "\n")
        if "cat" not in process.command:
            process.exit(0)

    options = {"server_host_keys": [sshd.host_key], "process_factory": greet, "config": None, "gss_host": None}
    server = await asyncssh.listen("127.0.0.1", 0, server_factory=server_class, **options)
    with contextlib.closing(server):
        return await client.say(sshd.config_file(port=server.get_port()), times=2)


def test_a_second_factor_is_asked_once(client, sshd):
    class TwoFactor(asyncssh.SSHServer):
        def kbdint_auth_supported(self):
            return True

        def get_kbdint_challenge(self, username, lang, submethods):
            return "", "", "", [("Verification code:", False)]

        def validate_kbdint_response(self, username, responses):
            return username == getpass.getuser() and list(responses) == ["123456"]

    client.answers = ["123456"]
    assert to_the_end(say_hello_to(TwoFactor, client, sshd)) == "hello\n" * 2
    assert [("Verification code:" in text, kind) for text, kind in client.questions] == [(True, "secret")]


def test_a_password_is_asked_for(client, sshd):
    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def kbdint_auth_supported(self):
            return False

        def validate_password(self, username, password):
            return password == "right"

    client.answers = ["wrong", "right"]
    assert to_the_end(say_hello_to(Server, client, sshd)) == "hello\n" * 2
    assert [kind for _, kind in client.questions] == ["secret", "secret"]


def test_the_users_own_control_master_is_reused(sshd, tmp_path):
    path = socket_dir() / "master"
    config = sshd.config_file(ControlPath=path, ControlMaster="auto")
    with subprocess.Popen(["ssh", "-F", config, "-N", "box"]) as master:
        try:
            until(path.exists)
            sshd.authorized.write_text("")
            assert Client("system", tmp_path)(config) == "hello\n"
        finally:
            master.kill()
    shutil.rmtree(path.parent)


def test_whatever_openssh_accepts_works(client, sshd, tmp_path):
    (spaced := tmp_path / "with space").mkdir()
    shutil.copy(sshd.key, spaced / "box.key")
    (spaced / "known").write_text(sshd.known_hosts_line(sshd.port))
    (spaced / "more.conf").write_text(f'Host box\n  IdentityFile "{spaced}/%n.key"\n  Port={sshd.port} # a comment\n')
    (config := tmp_path / "config").write_text(
        f'IgnoreUnknown UseKeychain\nUseKeychain yes\nInclude "{spaced}/*.conf"\n'
        'Match originalhost box exec "test 1 = 1"\n  HostName 127.0.0.1\n'
        "Host *\n  IdentityFile ~/%k.key\n"
        "  ServerAliveInterval 1m\n  ConnectTimeout 1m30s\n  RekeyLimit 1G 1h\n  ControlPersist 10m\n"
        "  PubkeyAuthentication unbound\n  HostKeyAlgorithms +ssh-rsa\n  Ciphers ^aes256-ctr\n  Compression yes\n"
        f'  UserKnownHostsFile {tmp_path}/absent "{spaced}/known"\n  StrictHostKeyChecking yes\n'
    )
    assert client(config) == "hello\n" and not client.questions


def test_a_proxy_command_is_run_by_a_shell(client, sshd, tmp_path):
    with contextlib.closing(Sshd(tmp_path / "gateway")) as gateway:
        command = f"ssh -F {gateway.config_file()} -W %h:%p $(echo box) 2>/dev/null"
        assert client(sshd.config_file(ProxyCommand=command)) == "hello\n" and gateway.logins() == 1
