import pytest
import torch

from h3gen.engine import RunError
from h3gen.pipelines import Request
from h3gen.pipelines.h3.config import DEFAULTS
from h3gen.pipelines.h3.plan import make_h3_clip_spec
from h3gen.pipelines.h3.sampler import H3Schedule, denoise


def plan(**options):
    return make_h3_clip_spec(Request(prompt="a fox", **options), DEFAULTS, 16, 50)


def test_the_standard_workload():
    standard = plan()
    assert (standard.size, standard.frames, standard.steps, standard.notices) == ((1344, 768), 124, 49, [])
    assert (standard.layout(512).tokens, standard.layout(512).prefix) == (38222, 926)
    assert (standard.policy.tau, standard.policy.dense_steps, standard.policy.dense_layers) == (1.0, 10, 2)


def test_positions_are_the_published_ones():
    video = plan().layout(10).positions()[424:]
    assert video.amin(0).tolist() == pytest.approx([10, 3.9051, -5.1660], abs=1e-4)
    assert video.amax(0).tolist() == pytest.approx([210, 27.0870, 36.1581], abs=1e-4)


@pytest.mark.parametrize(("options", "frames"), [({"frames": 1}, 5), ({"frames": 125}, 141), ({"seconds": 5}, 124)])
def test_frames_round_up_with_a_notice(options, frames):
    assert plan(**options).frames == frames
    assert f"up to {frames}" in plan(**options).notices[0]


def test_a_size_off_the_grid_is_computed_on_the_next_one():
    assert plan(size="1280X720").grid == (37, 46, 80)
    assert "computing 1280x736" in plan(size="1280X720").notices[0]


@pytest.mark.parametrize("options", [{"size": (1920, 1088)}, {"size": (2048, 256)}, {"frames": 22}])
def test_leaving_the_trained_range_is_a_warning(options):
    assert "outside the trained range" in plan(**options).notices[0]


@pytest.mark.parametrize("options", [{"steps": 1}, {"dense_steps": 49}, {"dense_layers": 50}])
def test_a_policy_with_no_sparse_call_says_so(options):
    assert "no call is sparse" in plan(attention="sparse", **options).notices[0]
    assert not plan(attention="sage", **options).notices


def test_each_stream_follows_its_own_schedule():
    seen = []

    def velocity(video, audio, step):
        seen.append((video.item(), audio.item()))
        return -torch.ones(1), -torch.ones(1)

    end = denoise(velocity, torch.ones(1), torch.ones(1), H3Schedule(4, 12.0, 3.0), lambda *_: None)
    assert torch.tensor(seen).T.flatten().tolist() == pytest.approx(
        [1, 0.973, 0.9231, 0.8, 1, 0.9, 0.75, 0.5], abs=1e-4
    )
    assert torch.cat(end).abs().max() < 1e-6


def test_a_nan_in_the_sound_stops_the_run_at_its_step():
    def velocity(video, audio, step):
        return video, audio * (torch.nan if step == 1 else 1)

    with pytest.raises(RunError, match=r"denoise stage at step 2 of 4 \(sound\)"):
        denoise(velocity, torch.ones(1), torch.ones(1), H3Schedule(4, 12.0, 3.0), lambda *_: None)


def test_files_given_as_an_iterator_outlast_the_checks():
    request = Request(prompt="a fox", loras=iter(["style.safetensors"]), references=iter(["fox.png"]))
    assert (list(request.loras), list(request.references)) == (["style.safetensors"], ["fox.png"])
