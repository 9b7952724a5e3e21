import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstall.cli.table import Column, show
from unstall.text import MAX_NAME_CHARS, clip, scrub


@given(st.text(st.characters()))
def test_scrubbed_text_prints_encodes_and_stays_as_it_is(text):
    scrubbed = scrub(text)
    assert scrubbed.isprintable()
    assert scrub(scrubbed) == scrubbed.encode().decode() == scrubbed


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("modèle 模型", "modèle 模型"),
        ("a\n\x1b\u202e\udcff", r"a\n\x1b\u202e\udcff"),
        ("\0" * 1000, r"\x00" * (MAX_NAME_CHARS // 4)),
        ("", None),
        (None, None),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_kept_name_is_scrubbed_and_bounded(name, kept):
    assert clip(name) == kept


def test_in_a_pipe_a_row_is_one_line_however_narrow_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    columns = [
        Column("NAME", lambda row: row[0], colour=lambda _: "red"),
        Column("N", lambda row: row[1], right=True),
        Column("UNUSED", lambda _: None, optional=True),
        Column("TEXT", lambda row: row[2]),
    ]
    rows = [("模型", 7, "word " * 50 + "end"), ("[b]:x:", 100, None)]
    show(lambda: rows, columns, as_json=False, watch=False, note=lambda row: ["a\nb", "c"] if row[2] else None)
    assert capsys.readouterr().out.splitlines() == [
        "NAME      N  TEXT",
        "模型      7  " + rows[0][2],
        "  a\\nb",
        "  c",
        "[b]:x:  100  -",
    ]
