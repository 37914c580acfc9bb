"""The normalizer's loop, its twin and its bound call, held to each other."""

import numpy as np
import pytest
import torch
from natively import run_natively

from keelrl.nn import Normalizer


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_every_way_to_update_gives_the_same_statistics(shape, monkeypatch):
    rng, values = np.random.default_rng(0), np.zeros((5, 7, *shape), np.float32)
    loop, twin, bound = (Normalizer(shape) for _ in range(3))
    update = bound._bind_update(values)
    for scale in (0, 1, 100):
        values[:] = rng.normal(50, scale, values.shape)
        run_natively(update)
        for kernels, normalizer in (("numba", loop), ("numpy", twin)):
            monkeypatch.setenv("KEELRL_KERNELS", kernels)
            normalizer.update(values)
            normalizer.update(values[:0])
        torch.testing.assert_close(bound.state_dict(), loop.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(twin.state_dict(), loop.state_dict(), rtol=0, atol=1e-10)

    values[-1, -1] = np.inf
    for failing in (lambda: run_natively(update), lambda: twin.update(values)):
        with pytest.raises(ValueError, match="Expected finite values"):
            failing()
    assert bound.count == twin.count == 105
    assert torch.equal(bound.mean, loop.mean)
