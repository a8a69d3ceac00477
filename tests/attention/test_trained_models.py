"""`switch_attention` and `swap_linears` on trained models, whose class tokens and outliers no random model has."""

import os

import pytest

from benchmarks.trained_models import SPOKEN, Dinov2, Whisper, word_edits


def downloaded(trial, *arguments):
    try:
        return trial("cpu", *arguments)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the model could not be downloaded: {error}")


@pytest.fixture(scope="module")
def dinov2():
    return downloaded(Dinov2, ["astronaut"])


@pytest.fixture(scope="module")
def whisper():
    return downloaded(Whisper)


@pytest.mark.parametrize(
    ("setting", "calls", "most", "cosine"),
    [("sage", {"sage:torch": 12}, 0.03, 0.999), ("int8", {"int8": 72}, 0.05, 0.995)],
)
def test_dinov2_keeps_its_embedding_in_8_bits(dinov2, setting, calls, most, cosine):
    found = dinov2.measure(setting)
    assert found["calls"] == calls and 0 < found["error"] < most and found["class_cosine"] > cosine


def test_the_default_prefix_saves_dinov2s_class_token_from_sparse(dinov2):
    assert dinov2.measure("sparse")["class_cosine"] > 0.93 > 0.85 > dinov2.measure("sparse, prefix=0")["class_cosine"]


@pytest.mark.parametrize(
    ("setting", "ran", "most", "words"),
    [("dense", "dense:sdpa", 1e-5, 0), ("sage", "sage:torch", 0.07, 4), ("int8", "int8", 0.06, 4)],
)
def test_whisper_hears_the_same(whisper, setting, ran, most, words):
    """It scales q itself, and passes a scale of 1."""
    assert word_edits(whisper.stock[1], SPOKEN) < len(SPOKEN.split()) / 4
    found = whisper.measure(setting)
    assert found["calls"][ran] >= 4 and found["error"] < most and found["words_changed"] <= words
