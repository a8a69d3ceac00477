from pathlib import Path

import pytest

from h3gen.engine import InputError
from h3gen.pipelines.request import LoraSpec, parse_lora


@pytest.mark.parametrize(
    ("text", "path", "strength", "order"),
    [
        ("ink", "ink", 1, None),
        ("ink:-0.5", "ink", -0.5, None),
        ("ink:Stacked", "ink", 1, "stacked"),
        ("ink:0:interleaved", "ink", 0, "interleaved"),
        ("ink:interleaved:0.5", "ink", 0.5, "interleaved"),
        (r"C:\loras\ink:2:stacked", r"C:\loras\ink", 2, "stacked"),
        ("take:2", "take:2", 1, None),
        ("take:2:stacked", "take:2", 1, "stacked"),
        ("take:2:0.5", "take:2", 0.5, None),
    ],
)
def test_a_strength_and_an_order_follow_the_file(tmp_path, monkeypatch, text, path, strength, order):
    monkeypatch.chdir(tmp_path)
    Path("take:2").touch()
    spec = parse_lora(text)
    assert spec == LoraSpec(Path(path), strength, order) == parse_lora(str(spec))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ink:stackd", "cannot use 'stackd'"),
        ("ink:0,5", "cannot use '0,5'"),
        ("ink:stacked:interleaved", "cannot use 'stacked'"),
        ("ink:nan:stacked", "strength"),
        (":stacked", "name is empty"),
    ],
)
def test_any_other_ending_is_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    Path("ink").touch()
    with pytest.raises(InputError, match=cause):
        parse_lora(text)
