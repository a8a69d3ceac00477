from collections import Counter

import pytest
import torch

from h3gen.engine.device import find_device
from h3gen.engine.graphs import GraphCache


@pytest.mark.gpu
def test_the_cache_is_bounded_and_replays_add_their_counts():
    calls = Counter()
    cache = GraphCache(find_device("cuda"), [calls], limit=2)

    def double(x, rehearsal):
        calls["double"] += 1
        return 2 * x

    for size in (1, 2, 1, 3, 1, 2):  # 3 pushes out 2, which was used longest ago
        x = torch.randn(size, device="cuda")
        assert torch.equal(cache.run(x, lambda: double), 2 * x)
    assert cache.events == {"captured": 4, "replayed": 6}
    assert calls == {"double": 6}
