import pytest
import torch

from h3gen.attention import Attention, SparsePolicy
from h3gen.attention.audit import Audit
from h3gen.attention.call import HeadTransform
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device


def test_groups_of_heads_add_up_and_the_model_gets_its_usual_answer():
    device = find_device()
    dtype = torch.bfloat16 if device.has_bf16 else torch.float32
    q, k, v = torch.randn(3, 1, 700, 4, 64).to(device.torch_device, dtype)
    options = {"q_transform": HeadTransform(), "k_transform": HeadTransform(), "prefix": 100}

    def attention(spec, dense_layers=0):
        return Attention(spec, head_size=64, dtype=dtype, policy=SparsePolicy(dense_layers=dense_layers))

    audit, sparse = Audit(attention("sparse", dense_layers=1), attention("dense")), attention("sparse")
    expected = [attention("sage")(q, k, v, **options), sparse(q, k, v, **options)]
    for layer in range(2):
        groups = zip(*(x.chunk(2, 2) for x in (q, k, v)), strict=True)
        answer = torch.cat([audit(*group, step=0, layer=layer, **options) for group in groups], 2)
        assert relative_error(answer, expected[layer]) < 0.01
    error = relative_error(expected[1][:, 100:], attention("dense")(q, k, v)[:, 100:])
    figures = {"step": 0, "density": pytest.approx(sparse.density, rel=0.01), "error": pytest.approx(error, rel=0.01)}
    assert audit.cells() == [figures | {"block": 0, "ran": "sage"}, figures | {"block": 1, "ran": "sparse"}]
