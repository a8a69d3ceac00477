import torch

from h3gen.engine.runtime.ranks import Ranks
from h3gen.engine.runtime.step_cache import StepCache


def forward(cache, picture_change, sound_change, later=1.0):
    """Blocks update their rows in place. The picture has far more of them."""
    parts = [torch.zeros(1000, 4), torch.zeros(2, 4)]
    cache.before(parts)
    parts[0] += picture_change
    parts[1] += sound_change
    if rest := cache.skips(parts):
        return [x + added for x, added in zip(parts, rest, strict=True)]
    for x in parts:
        x += later
    cache.after(parts)
    return parts


def test_a_hit_keeps_this_first_block_and_adds_the_last_whole_rest():
    cache = StepCache(0.1, Ranks())
    forward(cache, 1.0, 1.0, later=5.0)
    picture, sound = forward(cache, 1.0625, 1.0, later=99.0)
    assert cache.hits == 1 and picture.eq(6.0625).all() and sound.eq(6.0).all()


def test_changing_sound_is_not_skipped_under_a_steady_picture():
    cache = StepCache(0.1, Ranks())
    forward(cache, 1.0, 1.0)
    forward(cache, 1.0, 1.5)
    forward(cache, 1.5, 1.5)
    assert cache.hits == 0


def test_small_moves_add_up_to_a_whole_forward():
    cache = StepCache(0.1, Ranks())
    for change in (1.0, 1.06, 1.12):
        forward(cache, change, 1.0)
    assert cache.hits == 1
