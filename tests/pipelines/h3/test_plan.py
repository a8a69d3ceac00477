import pytest

from h3gen.pipelines import Request, load
from h3gen.pipelines.clip_spec import one_stage_policy
from h3gen.pipelines.h3.config import DEFAULTS
from h3gen.pipelines.h3.plan import clip_layout, make_h3_clip_spec
from h3gen.pipelines.pipeline import runner_of


def clip_spec(**options):
    return make_h3_clip_spec(Request(prompt="a fox", **options), DEFAULTS, 16)


def test_the_standard_workload():
    standard = clip_spec()
    assert (standard.size, standard.frames, standard.steps, standard.notices) == ((1344, 768), 124, 49, [])
    layout, policy = clip_layout(standard, 512), one_stage_policy(standard.request, standard.steps)
    assert (layout.tokens, layout.prefix) == (38222, 926)
    assert (policy.tau, policy.dense_steps, policy.dense_layers) == (1.0, 10, 2)


def test_positions_are_the_published_ones():
    video = clip_layout(clip_spec(), 10).positions()[424:]
    assert video.amin(0).tolist() == pytest.approx([10, 3.9051, -5.1660], abs=1e-4)
    assert video.amax(0).tolist() == pytest.approx([210, 27.0870, 36.1581], abs=1e-4)


@pytest.mark.parametrize(("options", "frames"), [({"frames": 1}, 5), ({"frames": 125}, 141), ({"seconds": 5}, 124)])
def test_frames_round_up_with_a_notice(options, frames):
    assert clip_spec(**options).frames == frames
    assert f"up to {frames}" in clip_spec(**options).notices[0]


def test_a_size_off_the_grid_is_computed_on_the_next_one():
    assert clip_spec(size="1280X720").grid == (37, 46, 80)
    assert "computing 1280x736" in clip_spec(size="1280X720").notices[0]


@pytest.mark.parametrize("options", [{"size": (1920, 1088)}, {"size": (2048, 256)}, {"frames": 22}])
def test_leaving_the_trained_range_is_a_warning(options):
    assert "outside the trained range" in clip_spec(**options).notices[0]


@pytest.mark.parametrize("options", [{"steps": 1}, {"dense_steps": 49}, {"dense_layers": 50}])
def test_a_policy_with_no_sparse_call_says_so(options):
    def warnings(attention):
        return str(runner.check(Request(prompt="a fox", attention=attention, **options)).warnings)

    runner = runner_of(load("synthetic:tiny"))
    assert "no call is sparse" in warnings("sparse") and "no call is sparse" not in warnings("sage")


def test_files_given_as_an_iterator_outlast_the_checks():
    request = Request(prompt="a fox", loras=iter(["style.safetensors"]), references=iter(["fox.png"]))
    assert (list(request.loras), list(request.references)) == (["style.safetensors"], ["fox.png"])
