import os
import stat
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from tests.ca.making import make, saved
from unstall.ca.authority import ensure, inspect
from unstall.errors import SetupError
from unstall.settings.model import Settings

START = """
import os, sys
from pathlib import Path
from unstall.ca.authority import ensure
from unstall.settings.model import Settings

renames, crash_at, replace = 0, int(sys.argv[2]), os.replace
def crashing(*paths):
    global renames
    renames += 1
    if renames == crash_at:
        os._exit(9)
    replace(*paths)
os.replace = crashing

print(flush=True)
sys.stdin.read()
authority = ensure(Settings(home=Path(sys.argv[1])), {})
print(authority.key.read_text(), authority.cert.read_text(), authority.bundle)
"""


def start_together(home, count, crash_at=0):
    command = [sys.executable, "-c", START, home, str(crash_at)]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    results = set()
    for process in processes:
        with process:
            results.add((process.stdout.read(), process.wait()))
    return results


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def own(tmp_path, cert, key):
    cert_file, key_file = saved(tmp_path / "own.pem", cert), saved(tmp_path / "own.key", key)
    return Settings(home=tmp_path / "home", ca_cert=cert_file, ca_key=key_file)


def test_each_install_gets_its_own_ca_and_keeps_it(tmp_path):
    first = ensure(Settings(home=tmp_path / "a"), {}).cert.read_bytes()
    again = ensure(Settings(home=tmp_path / "a"), {}).cert.read_bytes()
    other = ensure(Settings(home=tmp_path / "b"), {}).cert.read_bytes()
    assert first == again == (tmp_path / "a/ca.pem").read_bytes()
    assert x509.load_pem_x509_certificate(first).subject != x509.load_pem_x509_certificate(other).subject


def test_a_warm_start_writes_nothing(tmp_path):
    def snapshot():
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in tmp_path.rglob("*")}

    ensure(Settings(home=tmp_path), {})
    before = snapshot()
    ensure(Settings(home=tmp_path), {})
    assert snapshot() == before


def test_processes_that_start_at_once_end_up_with_one_ca(tmp_path):
    [(output, code)] = start_together(tmp_path / "home", 6)
    assert code == 0
    assert (tmp_path / "home/ca.pem").read_bytes() in output


@pytest.mark.parametrize("crash_at", [1, 2, 3], ids=["key", "certificate", "bundle"])
def test_a_crash_before_any_file_is_in_place_still_leaves_one_ca(tmp_path, crash_at):
    assert start_together(tmp_path, 1, crash_at) == {(b"", 9)}
    [(output, code)] = start_together(tmp_path, 2)
    assert code == 0
    assert (tmp_path / "ca.pem").read_bytes() in output
    with_key = [path for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert with_key == [tmp_path / "private/ca.key"]


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_others_can_read_the_certificate_and_never_the_key_whatever_the_umask(tmp_path, umask):
    home, before = tmp_path / "home", os.umask(umask)
    try:
        authority = ensure(Settings(home=home), {})
    finally:
        os.umask(before)
    assert (mode(authority.key), mode(authority.key.parent)) == (0o600, 0o700)
    assert {mode(home), mode(home / "trust")} == {0o755}
    assert {mode(path) for path in home.rglob("*.pem")} == {0o644}
    assert not any(b"PRIVATE" in path.read_bytes() for path in home.rglob("*.pem"))


def test_a_key_that_fsgroup_opened_is_closed_again(tmp_path):
    key = ensure(Settings(home=tmp_path), {}).key
    key.chmod(0o660)
    key.parent.chmod(0o2770)
    ensure(Settings(home=tmp_path), {})
    assert (mode(key), mode(key.parent) & 0o777) == (0o600, 0o700)


def test_a_private_folder_that_another_user_made_is_refused(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SetupError, match="belongs to another user"):
        ensure(Settings(home=tmp_path), {})


def test_damaged_public_files_are_written_again(tmp_path):
    ensure(Settings(home=tmp_path), {})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.pem")}
    for path in before:
        path.write_bytes(b"")
    ensure(Settings(home=tmp_path), {})
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.pem")} == before


@pytest.mark.parametrize("problem", ["expired", "damaged"])
def test_an_unusable_ca_is_kept_and_the_fix_in_the_message_works(tmp_path, problem):
    key, old = ensure(Settings(home=tmp_path), {}).key, make(days=(-9, -1))
    content = old.key_pem() + old.pem if problem == "expired" else key.read_bytes()[:100]
    key.write_bytes(content)
    with pytest.raises(SetupError, match=f"{problem}.*delete {key}"):
        ensure(Settings(home=tmp_path), {})
    assert key.read_bytes() == content
    key.unlink()
    assert ensure(Settings(home=tmp_path), {}).cert.read_bytes() in key.read_bytes()


@pytest.mark.parametrize("home", ["file", "file/below"])
def test_a_home_that_cannot_be_made_names_the_flag(tmp_path, home):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--home"):
        ensure(Settings(home=tmp_path / home), {})


def test_inspecting_makes_nothing(tmp_path):
    settings = Settings(home=tmp_path / "home")
    assert inspect(settings) == []
    assert not settings.home.exists()
    made = ensure(settings, {}).cert.read_bytes()
    assert inspect(settings) == x509.load_pem_x509_certificates(made)


def test_an_own_chain_is_published_signer_first_and_without_its_key(tmp_path):
    root = make()
    middle = make(issuer=root)
    everything = middle.key_pem() + root.pem + middle.pem
    authority = ensure(own(tmp_path, everything, everything), {})
    assert authority.cert.read_bytes() == (tmp_path / "home/ca.pem").read_bytes() == middle.pem + root.pem
    assert root.pem in authority.bundle.read_bytes()
    assert not any(b"PRIVATE" in path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file())


def test_a_later_start_with_another_ca_leaves_an_own_one_alone(tmp_path):
    made = make()
    authority = ensure(own(tmp_path, made.pem, made.key_pem()), {})
    ensure(Settings(home=tmp_path / "home"), {})
    assert authority.cert.read_bytes() == made.pem


def pair(**how):
    made = make(**how)
    return made.pem, made.key_pem()


def under_an_expired_root():
    root = make(days=(-9, -1))
    cert, key = pair(issuer=root)
    return cert + root.pem, key


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: pair(days=(-9, -1)), r"own.pem expired on \d{4}-.*--ca-cert"),
        (under_an_expired_root, "expired"),
        (lambda: pair(days=(2, 9)), "not valid until.*clock"),
        (lambda: (make().pem, make().key_pem()), "own.key does not match"),
        (lambda: ((made := make()).pem, made.key_pem(b"secret")), "encrypted.*openssl pkey"),
        (lambda: pair(ca=False), "not a CA"),
        (lambda: pair(signs=False), "not a CA"),
        (lambda: pair(key=ed25519.Ed25519PrivateKey.generate()), "must be EC"),
        (lambda: pair(key=rsa.generate_private_key(65537, 1024)), "2048 bits"),
        (lambda: (make().pem.replace(b"MII", b"AAA", 1), make().key_pem()), "own.pem is damaged"),
        (lambda: (b"", make().key_pem()), "own.pem .* no PEM certificate"),
        (lambda: pair()[::-1], "own.key .* no PEM private key"),
    ],
)
def test_an_own_ca_that_cannot_work_is_refused_in_one_line(tmp_path, files, message):
    with pytest.raises(SetupError, match=message) as raised:
        ensure(own(tmp_path, *files()), {})
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "home/ca.pem").exists()


@pytest.mark.parametrize(("how", "warning"), [({"days": (-1, 9)}, "expires on"), ({"signs": None}, "no keyUsage")])
def test_a_ca_that_will_cause_trouble_gets_a_warning_and_a_sound_one_none(tmp_path, caplog, how, warning):
    ensure(own(tmp_path, *pair()), {})
    assert not caplog.records
    ensure(own(tmp_path, *pair(**how)), {})
    assert warning in caplog.text
