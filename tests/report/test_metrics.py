import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.report.making import ScriptedLive, finished, flow, request, stalled, whole
from tests.support import needs
from unstall.records.lifecycle import Replayed, Started
from unstall.records.vocabulary import Kind, ReplayResult
from unstall.report.metrics import Metrics


def render(records, *flows):
    metrics = Metrics(ScriptedLive(*flows), lambda: {"url": (2, 1)})
    for record in records:
        metrics.on_record(record)
    return metrics.render().decode()


def samples(text):
    """By name and label values, but for the provider."""
    return {
        (sample.name.removeprefix("unstall_"), *(v for k, v in sample.labels.items() if k != "provider")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def rescue(**fields):
    made = request(**fields)
    times = {"duration_seconds": 310.0, "first_content_seconds": 302.0, "max_gap_seconds": 1.0}
    ended = finished(made, "rescued", input_tokens=11, output_tokens=7, **times)
    return [Started(request=made), stalled(made), Replayed(request=made, result=ReplayResult.OK), ended]


def test_the_public_names_and_labels():
    families = text_string_to_metric_families(render(whole()))
    assert {family.name: (family.type, *sorted(family.samples[-1].labels)) for family in families} == {
        "unstall_requests": ("counter", "outcome", "provider"),
        "unstall_stalls": ("counter", "kind", "provider"),
        "unstall_replays": ("counter", "provider", "result"),
        "unstall_provider_errors": ("counter", "category", "provider"),
        "unstall_tokens": ("counter", "direction", "provider"),
        "unstall_active_streams": ("gauge", "provider"),
        "unstall_longest_silence_seconds": ("gauge", "provider"),
        "unstall_time_to_first_content_seconds": ("histogram", "provider"),
        "unstall_max_gap_seconds": ("histogram", "provider"),
        "unstall_request_duration_seconds": ("histogram", "provider"),
        "unstall_notifications_pending": ("gauge", "target"),
        "unstall_notifications_undelivered": ("gauge", "target"),
    }


def test_counters_exist_at_zero_from_a_providers_first_request():
    found = samples(render([Started(request=request())]))
    assert [found["stalls_total", kind] for kind in Kind] == [0] * len(Kind)
    assert found["requests_total", "aborted"] == found["active_streams",] == 0


def test_each_record_is_counted_once():
    found = samples(render([*rescue(), *whole("rate_limit")]))
    assert {key: value for key, value in found.items() if value and key[0].endswith("_total")} == {
        ("requests_total", "rescued"): 1,
        ("requests_total", "provider_error"): 1,
        ("stalls_total", "idle"): 1,
        ("replays_total", "ok"): 1,
        ("provider_errors_total", "rate_limit"): 1,
        ("tokens_total", "input"): 11,
        ("tokens_total", "output"): 7,
    }
    assert [found["max_gap_seconds_bucket", edge] for edge in ("0.5", "1.0", "3600.0", "+Inf")] == [0, 1, 1, 1]
    assert (found["request_duration_seconds_count",], found["time_to_first_content_seconds_sum",]) == (2, 302)
    assert (found["notifications_pending", "url"], found["notifications_undelivered", "url"]) == (2, 1)


def test_a_drill_counts_as_a_request_and_in_no_stall_metric():
    found = samples(render([*rescue(drill=True), *whole("overloaded", drill=True)]))
    counted = {key[0] for key, value in found.items() if value and not key[0].startswith("notifications")}
    assert counted == {"requests_total", "tokens_total"}


def test_a_tunnel_is_no_active_stream():
    flows = [flow(silent_seconds=4), flow(silent_seconds=9), flow(phase="tunnel", silent_seconds=500)]
    text = render([], *flows, flow(phase="tunnel", provider="example.com"))
    assert (samples(text)["active_streams",], samples(text)["longest_silence_seconds",]) == (2, 9)
    assert "example.com" not in text


def test_promtool_accepts_them_whatever_a_host_is_called():
    text = render([*rescue(), *whole("auth", provider='a"b\\\n\udcff')], flow())
    done = subprocess.run([needs.program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
