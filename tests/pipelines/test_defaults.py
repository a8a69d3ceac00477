from dataclasses import replace

import pytest

from h3gen.engine.errors import InputError
from h3gen.pipelines import Request
from h3gen.pipelines.h3.config import DEFAULTS


def stated(folder, text, encoding="utf-8"):
    (folder / "h3gen.json").write_text(text, encoding)
    return DEFAULTS.overridden_by(folder / "h3gen.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_whole_numbers_may_be_spelled_in_any_way(tmp_path, encoding):
    text = '{"size": [64.0, 32], "steps": "8", "frames": 2.2e1, "trained_pixels": [0, 1e6], "notice": null}'
    wanted = replace(DEFAULTS, size=(64, 32), steps=8, frames=22, trained_pixels=(0, 10**6))
    assert stated(tmp_path, text, encoding) == wanted


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ('{"frames": Infinity}', "frames takes whole numbers from 1 to 10000, not Infinity"),
        ('{"trained_frames": [1, NaN]}', "trained_frames takes whole numbers of 0 or more, not NaN"),
        ('{"steps": 2.9}', "steps takes whole numbers .* not 2.9"),
        ('{"steps": true}', "not true"),
        ('{"reference_edge": 8}', "from 32 to 8192"),
        ('{"steps": 2, "steps": 3}', "'steps' is given twice"),
        ('{"steps": 2,}', "line 1, column 1[23].*no comma after a last item"),
        ('{\n// mine\n"steps": 2}', "line 2, column 1.*no comments"),
        ('{"size": "wide"}', 'size must be "WIDTHxHEIGHT"'),
        ('{"trained_frames": 5}', r"must be \[least, most\]"),
        ('{"trained_frames": [9, 5]}', "in that order"),
        ('{"vocabulary": "red"}', "list of words"),
        ("[]", "one object"),
    ],
)
def test_a_mistake_in_h3gen_json_is_named(tmp_path, text, mistake):
    with pytest.raises(InputError, match=rf"correct .*h3gen\.json.*{mistake}"):
        stated(tmp_path, text)


def test_a_nul_in_a_prompt_is_named():
    with pytest.raises(InputError, match="holds a NUL"):
        Request(prompt="a\0fox")
