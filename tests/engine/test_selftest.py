import math

import pytest
import torch

from h3gen.engine.selftest import Failure, self_test

ONES = torch.ones(4)


def test_only_an_error_under_the_limit_passes():
    assert self_test(lambda: ONES * 1.05, ONES, 0.1) is None
    assert self_test(lambda: ONES * 1.2, ONES, 0.1) == Failure(pytest.approx(0.2), None)
    assert math.isnan(self_test(lambda: ONES * torch.nan, ONES, 0.1).error)


@pytest.mark.parametrize(("run", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: ONES[:3], RuntimeError)])
def test_a_kernel_that_raises_or_gives_another_shape_fails_with_the_cause(run, kind):
    error, cause = self_test(run, ONES, 0.1)
    assert error is None and isinstance(cause, kind)
