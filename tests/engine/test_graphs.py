from collections import Counter

import pytest
import torch

from h3gen.engine.device import find_device
from h3gen.engine.graphs import GraphCache


@pytest.mark.gpu
def test_the_cache_is_bounded_and_replays_add_their_counts():
    calls = Counter()
    cache = GraphCache(find_device("cuda"), [calls], limit=2)

    weight = torch.randn(512, 512, device="cuda")

    def multiply(x, rehearsal):
        calls["multiply"] += 1
        return x @ weight

    for rows in (1, 2, 1, 3, 1, 3):  # 3 finds the cache full
        x = torch.randn(rows, 512, device="cuda")
        GraphCache(find_device("cuda"), []).run(x[:1], lambda: lambda y, _: y @ weight)  # another, dropped at once
        torch.cuda.empty_cache()
        torch.testing.assert_close(cache.run(x, lambda: multiply), x @ weight)
    assert cache.events == {"captured": 4, "replayed": 6}
    assert calls == {"multiply": 6}
