import ssl
from pathlib import Path

import certifi
import pytest

from tests.ca.making import make, saved
from unstall.ca import roots
from unstall.ca.authority import ensure
from unstall.ca.variables import CA_VARIABLES
from unstall.errors import SetupError
from unstall.settings.model import Settings

DAMAGED = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home")


def loaded(path):
    """What OpenSSL makes of a file."""
    return set(ssl.create_default_context(cafile=path).get_ca_certs(binary_form=True))


def test_clients_get_the_system_roots_and_ours_and_upstreams_never_ours(settings, tmp_path, monkeypatch):
    system = saved(tmp_path / "system.pem", make().pem)
    monkeypatch.setattr(roots, "SYSTEM_FILES", (str(tmp_path / "absent"), str(system)))
    authority = ensure(settings, {})
    assert loaded(system) <= loaded(authority.upstream_bundle)
    assert loaded(authority.bundle) - loaded(authority.upstream_bundle) == loaded(authority.cert)
    for name in ("bundle.pem", "trust/bundle.pem"):
        assert (settings.home / name).read_bytes() == authority.bundle.read_bytes()


def test_a_system_with_no_roots_gets_mozillas(settings, monkeypatch):
    monkeypatch.setattr(roots, "SYSTEM_FILES", ())
    assert loaded(ensure(settings, {}).upstream_bundle) == loaded(Path(certifi.where()))


def test_whatever_the_user_already_trusts_stays_trusted(settings, tmp_path):
    files = {name: saved(tmp_path / name, make().pem) for name in [*CA_VARIABLES, "upstream", "0123abcd.0"]}
    stray = saved(tmp_path / "not-hashed.pem", make().pem)
    environ = {name: str(files[name]) for name in CA_VARIABLES} | {"SSL_CERT_DIR": str(tmp_path)}
    authority = ensure(Settings(home=settings.home, upstream_ca=files["upstream"]), environ)
    for bundle in (authority.bundle.read_bytes(), authority.upstream_bundle.read_bytes()):
        assert [name for name, file in files.items() if file.read_bytes() not in bundle] == []
        assert stray.read_bytes() not in bundle


def test_a_certificate_goes_in_once_and_a_key_beside_it_never(settings, tmp_path):
    made = make()
    plain = saved(tmp_path / "plain", made.pem[:200] + made.key_pem() + made.pem + made.key_pem())
    windows = saved(tmp_path / "windows", "# Société\n".encode() + made.pem.replace(b"\n", b"\r\n"))
    before = ensure(settings, {}).bundle.read_bytes()
    after = ensure(settings, {"SSL_CERT_FILE": str(plain), "AWS_CA_BUNDLE": str(windows)}).bundle.read_bytes()
    assert after.replace(made.pem, b"", 1) == before != after


def test_the_bundle_does_not_grow_when_the_variables_name_it(settings, tmp_path):
    first = ensure(settings, {"SSL_CERT_FILE": str(saved(tmp_path / "corporate", make().pem))})
    for path in (first.bundle, settings.home / "bundle.pem"):
        assert ensure(settings, dict.fromkeys(CA_VARIABLES, str(path))).bundle == first.bundle


def test_runs_with_different_environments_keep_their_own_bundles(settings, tmp_path):
    a, b = saved(tmp_path / "a", make().pem), saved(tmp_path / "b", make().pem)
    first, second = ensure(settings, {"SSL_CERT_FILE": str(a)}), ensure(settings, {"SSL_CERT_FILE": str(b)})
    assert loaded(first.bundle) ^ loaded(second.bundle) == loaded(a) | loaded(b)
    assert loaded(first.upstream_bundle) - loaded(second.upstream_bundle) == loaded(a)


def test_one_damaged_certificate_does_not_spoil_the_bundle(settings, tmp_path, caplog):
    sound = saved(tmp_path / "sound", make().pem)
    mixed = saved(tmp_path / "mixed", DAMAGED + sound.read_bytes() + DAMAGED.replace(b"AAAA", b"\xff"))
    assert loaded(sound) <= loaded(ensure(settings, {"SSL_CERT_FILE": str(mixed)}).bundle)
    assert f"{mixed} holds a damaged certificate" in caplog.text


def test_a_missing_file_gets_a_warning_unless_it_is_our_bundle_yet_to_be_written(settings, tmp_path, caplog):
    ensure(settings, {"SSL_CERT_FILE": str(settings.home / "bundle.pem"), "AWS_CA_BUNDLE": ""})
    assert not caplog.records
    ensure(settings, {"SSL_CERT_FILE": str(tmp_path / "absent")})
    assert f"SSL_CERT_FILE names {tmp_path / 'absent'}" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no PEM certificate"), (make().key_pem(), "no PEM certificate"), (DAMAGED, "damaged")],
    ids=["empty", "key", "damaged"],
)
def test_an_upstream_ca_without_a_certificate_is_refused(settings, tmp_path, content, message):
    with pytest.raises(SetupError, match=f"--upstream-ca .*{message}"):
        ensure(Settings(home=settings.home, upstream_ca=saved(tmp_path / "upstream", content)), {})


EMSIGN = ("emSign Root CA - G1", "emSign Root CA - C1", "emSign ECC Root CA - G3", "emSign ECC Root CA - C3")


@pytest.fixture
def old_store(tmp_path, monkeypatch):
    """The system's file, and the roots in it that are no longer trusted."""
    stale = saved(tmp_path / "emsign.pem", b"".join(make(name=name).pem for name in EMSIGN))
    store = saved(tmp_path / "system.pem", stale.read_bytes() + make(name="emSign Root TLS CA - G1").pem)
    monkeypatch.setattr(roots, "SYSTEM_FILES", (str(store),))
    return store, stale


def test_an_old_store_loses_its_emsign_roots_and_gains_the_current_ones(settings, old_store):
    store, stale = old_store
    settings.home.mkdir()
    earlier = saved(settings.home / "bundle.pem", store.read_bytes())
    authority = ensure(settings, {"SSL_CERT_FILE": str(store), "CURL_CA_BUNDLE": str(earlier)})
    for bundle in (authority.bundle, authority.upstream_bundle):
        assert loaded(store) - loaded(bundle) == loaded(stale)
        assert loaded(Path(certifi.where())) <= loaded(bundle)


def test_emsign_roots_stay_where_the_user_names_them(settings, old_store):
    _, stale = old_store
    by_flag = ensure(Settings(home=settings.home, upstream_ca=stale), {})
    for authority in (by_flag, ensure(settings, {"NODE_EXTRA_CA_CERTS": str(stale)})):
        assert loaded(stale) <= loaded(authority.bundle) & loaded(authority.upstream_bundle)


@pytest.mark.parametrize(
    ("file", "text"),
    [(".aws/config", "[profile work]\nca_bundle = {}\n"), (".config/pip/pip.conf", "[global]\ncert={}")],
)
def test_a_ca_in_a_config_file_that_our_variables_override_stays_trusted(settings, tmp_path, file, text):
    theirs = saved(tmp_path / "theirs.pem", make().pem)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text.format(theirs))
    assert loaded(theirs) <= loaded(ensure(settings, {"HOME": str(tmp_path)}).bundle)


def test_a_broken_config_file_is_named_but_not_quoted(settings, tmp_path, caplog):
    ensure(settings, {"AWS_CONFIG_FILE": str(saved(tmp_path / "aws", b"secret = planted"))})
    assert str(tmp_path / "aws") in caplog.text
    assert "planted" not in caplog.text
