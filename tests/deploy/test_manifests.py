"""The manifests fit their schemas and agree with the code and with each other."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from check_jsonschema.builtin_schemas import get_builtin_schema
from jsonschema import ValidationError, validate

from unstall.ca.variables import CA_VARIABLES
from unstall.settings.load import load
from unstall.settings.model import SPECS, variable_name

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"(UNSTALL_\w+)=(\S+)", DOCKERFILE))
IMAGE = load(environ=IMAGE_ENV)
RULES = (ROOT / "deploy/transparent/redirect.nft").read_text()


def read(name):
    return yaml.safe_load((ROOT / "deploy" / name).read_text())


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


POD = read("kubernetes/agent.yaml")["spec"]["template"]
[SIDECAR], [AGENT] = POD["spec"]["initContainers"], POD["spec"]["containers"]
REDIRECT, PATCHED_SIDECAR = read("transparent/patch.yaml")["spec"]["template"]["spec"]["initContainers"]
SERVICES = read("compose.yaml")["services"]
COMPOSE_ENV = dict(line.partition("=")[::2] for line in SERVICES["unstall"]["environment"])


@pytest.mark.parametrize("version", ["1.33", "1.37"])
@pytest.mark.parametrize("name", ["kubernetes/agent.yaml", "transparent/patch.yaml"])
def test_the_manifests_fit_the_kubernetes_schemas(name, version):
    manifest = read(name)
    pod = manifest["spec"]["template"]["spec"]
    pod.setdefault("containers", [AGENT])
    kubernetes_validate.validate(manifest, version, strict=True)

    pod["initContainers"][0]["restartPolcy"] = "Always"
    with pytest.raises(kubernetes_validate.ValidationError, match="restartPolcy"):
        kubernetes_validate.validate(manifest, version, strict=True)


def test_the_compose_file_fits_the_specification():
    schema, compose = get_builtin_schema("vendor.compose-spec"), read("compose.yaml")
    validate(compose, schema)

    compose["services"]["agent"]["read_olny"] = True
    with pytest.raises(ValidationError):
        validate(compose, schema)


def test_every_unstall_variable_is_a_setting():
    named = {*IMAGE_ENV, *variables(SIDECAR), *variables(PATCHED_SIDECAR), *COMPOSE_ENV}
    assert named <= set(map(variable_name, SPECS))


@pytest.mark.parametrize(
    ("environ", "proxy"),
    [
        (variables(AGENT), IMAGE.listen),
        (SERVICES["agent"]["environment"], f"unstall:${{UNSTALL_TOKEN}}@unstall:{load(None, COMPOSE_ENV).listen.port}"),
    ],
    ids=["kubernetes", "compose"],
)
def test_the_agent_is_pointed_at_the_proxy_and_the_bundle(environ, proxy):
    assert environ["HTTPS_PROXY"] == environ["https_proxy"] == f"http://{proxy}"
    assert {environ.get(name) for name in CA_VARIABLES} == {"/etc/unstall/bundle.pem"}


def test_the_agent_mounts_only_the_public_folder():
    [mount], [volume] = AGENT["volumeMounts"], SERVICES["agent"]["volumes"]
    assert (mount["subPath"], mount["readOnly"]) == ("trust", True)
    assert (volume["volume"]["subpath"], volume["read_only"]) == ("trust", True)


def test_the_sidecar_is_not_killed_while_it_drains():
    assert POD["spec"]["terminationGracePeriodSeconds"] > IMAGE.drain_timeout + 5
    assert int(SERVICES["unstall"]["stop_grace_period"].removesuffix("s")) > IMAGE.drain_timeout + 5


def test_probes_and_scrapes_reach_admin():
    assert IMAGE.admin.host == "0.0.0.0"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert SIDECAR[probe]["httpGet"] == {"path": "/healthz", "port": IMAGE.admin.port}
    monitor = read("kubernetes/podmonitor.yaml")["spec"]
    assert monitor["selector"]["matchLabels"].items() <= POD["metadata"]["labels"].items()
    assert SIDECAR["ports"] == [{"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": IMAGE.admin.port}]
    [job] = read("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"unstall:{IMAGE.admin.port}"]}]


def test_the_redirect_exempts_the_sidecar_and_not_the_agent():
    defined = dict(re.findall(r"^define (\w+) = (\d+)$", RULES, re.MULTILINE))
    user = int(defined["proxy_uid"])
    assert f"USER {user}:" in DOCKERFILE
    assert SIDECAR["securityContext"]["runAsUser"] == user != AGENT["securityContext"]["runAsUser"]
    assert variables(PATCHED_SIDECAR)["UNSTALL_TRANSPARENT"] == f"127.0.0.1:{defined['proxy_port']}"
    assert REDIRECT["securityContext"]["capabilities"]["add"] == ["NET_ADMIN"]
