"""Every agent here is a script that prints a version, on a PATH that holds nothing else."""

import json
import socket

import certifi
import pytest

from tests.admin.stage import unstall_process
from tests.ca.making import make, saved
from unstall.admin import registry
from unstall.ca import authority, roots
from unstall.ca.variables import CA_VARIABLES
from unstall.doctor.checks import examine
from unstall.report.database import Database
from unstall.runner.environment.variables import proxy_variables
from unstall.settings.load import load
from unstall.settings.values import Address

OURS = Address("127.0.0.1", 1)


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "unstall"
        self.environ = {"HOME": str(folder), "PATH": str(folder / "bin")}
        self.flags = {"home": self.home, "listen": "127.0.0.1:0", "admin": "127.0.0.1:0"}
        self.flags["config"] = self.write("config.toml", "")

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install(self, name, version="1.0.0"):
        self.write(f"bin/{name}", f"#!/bin/sh\necho {version}\n").chmod(0o755)

    def settings(self, **flags):
        given = {name: value if isinstance(value, list) else str(value) for name, value in (self.flags | flags).items()}
        return load(given, {})

    def problems(self, **flags):
        """All but the ok findings, as one text. Each must have a fix."""
        found = [each for each in examine(self.settings(**flags), self.environ, self.folder) if each.level != "ok"]
        assert all(each.fix for each in found)
        return "\n".join(f"{each.level} {each.check}: {each.message} -> {each.fix}" for each in found)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(roots, "SYSTEM_FILES", (certifi.where(),))
    return Machine(tmp_path)


@pytest.fixture
def behind_us(machine):
    """A shell that has run `unstall env`, and the registry's word that the proxy runs."""
    settings = machine.settings()
    machine.environ |= proxy_variables(settings, OURS, authority.ensure(settings, {}).bundle, {})
    with registry.registered(machine.home, registry.Registration(pid=7, admin="127.0.0.1:2", proxy=str(OURS))):
        yield machine


def test_a_fresh_machine_is_fine_and_nothing_is_written_or_contacted(machine, monkeypatch):
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("the doctor used the network"))
    for name, version in {"node": "v24.1.0", "opencode": "1.19.5", "claude": "2", "codex": "0"}.items():
        machine.install(name, version)
    assert machine.problems() == ""
    assert not machine.home.exists()


def test_a_shell_set_up_by_env_is_fine(behind_us):
    assert behind_us.problems() == ""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"NODE_EXTRA_CA_CERTS": ""}, "warn variables: unstall's CA is missing from NODE_EXTRA_CA_CERTS"),
        (dict.fromkeys(CA_VARIABLES, __file__), "fail variables: unstall's CA is missing"),
        ({"SSL_CERT_FILE": "/no/such.pem"}, "SSL_CERT_FILE names /no/such.pem"),
        ({"NODE_USE_ENV_PROXY": ""}, "NODE_USE_ENV_PROXY=1"),
        ({"no_proxy": "intranet.test,.openai.com"}, "go round the proxy: .openai.com ->"),
        ({"no_proxy": "", "NO_PROXY": ""}, "NO_PROXY lacks localhost"),
        ({"HTTPS_PROXY": "http://me:planted@corp.test:3128"}, "HTTPS_PROXY and https_proxy differ"),
        ({"https_proxy": "socks5://me:planted@corp.test"}, "cannot chain"),
        ({"UNSTALL_IDLE_TIMOUT": "5"}, "rename it to UNSTALL_IDLE_TIMEOUT"),
        ({"NODE_TLS_REJECT_UNAUTHORIZED": "0"}, "trust every certificate"),
    ],
)
def test_variables(behind_us, change, expected):
    behind_us.environ |= change
    assert expected in behind_us.problems()
    assert "planted" not in behind_us.problems()


def test_a_port_is_a_problem_only_if_a_stranger_has_it(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        machine.environ["HTTPS_PROXY"] = f"http://{address}"
        assert f"fail ports: --listen {address}: address already in use" in machine.problems(listen=address)
        assert "no proxy of this home runs there" in machine.problems(listen=address)
        with registry.registered(machine.home, registry.Registration(pid=7, admin="127.0.0.1:2", proxy=address)):
            assert "ports" not in machine.problems(listen=address)


def test_a_listener_off_loopback_needs_its_token(machine):
    assert "set --token" in machine.problems(listen="0.0.0.0:0")
    assert machine.problems(listen="0.0.0.0:0", token="sesame") == ""


def test_an_old_store_is_a_warning(machine, monkeypatch):
    store = saved(machine.folder / "old.pem", make(name="emSign ECC Root CA - G3").pem)
    monkeypatch.setattr(roots, "SYSTEM_FILES", (str(store),))
    assert f"warn roots: {store} is old" in machine.problems()


def test_keepalive(machine, monkeypatch):
    assert "some routers forget" in machine.problems(keepalive="120,5,3")
    monkeypatch.delattr(socket, "TCP_KEEPCNT")
    assert "ignores TCP_KEEPCNT" in machine.problems()


def test_an_open_key_a_damaged_ca_and_a_damaged_database(machine):
    key = authority.ensure(machine.settings(), {}).key
    key.chmod(0o644)
    assert f"chmod 600 {key}" in machine.problems()
    key.write_text("damage")
    Database(machine.home).path.write_text("damage" * 1000)
    assert [line.partition(":")[0] for line in machine.problems().splitlines()] == ["fail ca", "fail database"]


@pytest.mark.parametrize(
    ("program", "version", "expected"),
    [
        *[("node", version, "ignores the proxy variables") for version in ("v20.20.2", "v22.20.0", "v23.11.0")],
        ("node", "v22.21.0", ""),
        ("opencode", "1.18.3", "hangs for ever"),
        ("opencode", "2.2.5", "--standalone"),
        ("opencode", "broken", "gave no version"),
        ("gemini", "0.72.0", "--hold all"),
    ],
)
def test_agents(machine, program, version, expected):
    machine.install(program, version)
    found = machine.problems()
    assert (expected in found, bool(found)) == (True, bool(expected))


def test_gateways_in_the_agents_own_files(machine):
    machine.install("claude")
    env = {"HTTPS_PROXY": "http://planted@corp.test", "ANTHROPIC_BASE_URL": "https://planted@llm.test/?key=planted"}
    machine.write(".claude/settings.json", json.dumps({"env": env}))
    machine.write(".codex/config.toml", '[model_providers.local]\nbase_url = "http://127.0.0.1:11434/v1"')
    found = machine.problems()
    assert "sets HTTPS_PROXY" in found
    assert "only `unstall run -- codex` guards" in found
    assert "add --guard-host llm.test" in found
    assert "--reverse 127.0.0.1:PORT=http://127.0.0.1:11434" in found
    assert "planted" not in found
    assert "llm.test" not in machine.problems(guard_host=["*.test"])


def test_the_command_exits_1_on_a_failure_and_prints_the_fix(machine):
    flags = ["doctor", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    fine = unstall_process(machine.home, *flags, "--json")
    # The age of this machine's roots is not ours to choose.
    levels = {each["level"] for each in json.loads(fine.stdout) if each["check"] != "roots"}
    assert (fine.returncode, levels) == (0, {"ok"})
    broken = unstall_process(machine.write("file", "") / "home", *flags)
    assert (broken.returncode, "  fix: choose another --home" in broken.stdout) == (1, True)
