"""`unstall config`"""

from tests.runner.running import UNSTALL

TABLES = """
[[override]]
model = "modèle-*"
replay = false
hedge_after = "20s"
[[fallback]]
host = "api.anthropic.com"
to_url = "https://llm.corp.test/anthropic"
key_env = "GATEWAY_KEY"
[[fallback]]
model = "m"
to_model = "spare"
key_env = "gsk_planted"
on = ["stall"]
"""


def test_it_shows_the_tables_and_no_key_in_an_ascii_locale(place):
    (config := place.folder / "réglages.toml").write_text(TABLES, "utf-8")
    place.env |= {"GATEWAY_KEY": "planted", "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = place.call([*UNSTALL, "config", "--config", config])
    assert (done.returncode, done.stderr) == (0, "")
    assert r"host=* model=mod\xe8le-* replay=false hedge_after=20s" in done.stdout
    assert "to_url=https://llm.corp.test/anthropic key_env=GATEWAY_KEY on=stall,overloaded," in done.stdout
    assert "model=m to_model=spare key_env=(not set) on=stall " in done.stdout
    assert "planted" not in done.stdout
