import copy
from functools import partial

import pytest
import torch

from keelrl.nn._optimizers import Adam, RMSprop
from keelrl.nn._torch import seeded


@pytest.mark.parametrize("max_norm", [0, 0.3, 100])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Adam, partial(torch.optim.Adam, eps=1e-5)),
        (RMSprop, partial(torch.optim.RMSprop, eps=1e-5)),
    ],
)
def test_the_steps_are_torchs(ours, theirs, max_norm):
    with seeded(0):
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        batches = torch.randn(20, 8, 3)
    net.unused = torch.nn.Parameter(torch.ones(2))
    net[0].bias.requires_grad_(False)
    twin = copy.deepcopy(net)
    ours, theirs = ours(net.parameters(), 0.01, max_norm), theirs(twin.parameters(), lr=0.01)

    for batch in batches:
        norm = ours.minimize((net(batch) - 1).square().mean())
        theirs.zero_grad()
        (twin(batch) - 1).square().mean().backward()
        their_norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), max_norm or torch.inf)
        theirs.step()
        assert norm.item() == pytest.approx(their_norm.item(), rel=1e-4)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
