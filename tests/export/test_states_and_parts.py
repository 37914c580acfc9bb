"""Exports of recurrent and masked policies, and of nested actions."""

import numpy as np
import pytest
import torch
from export.exported import MOSTLY_SLOW, description, module_of, require, scrambled, session_of
from tasks import Gripper, summing

from keelrl import tree
from keelrl.export import export_policy
from keelrl.nn import ActorCritic, QPolicy
from keelrl.specs import Composite, Discrete, MultiBinary


def written(policy, file):
    """A function from the inputs in order to a list of the outputs."""
    require(file.suffix)
    export_policy(policy, file)
    if file.suffix == ".onnx":
        names = [port["name"] for port in description(file)["inputs"]]
        return lambda *xs: session_of(file).run(None, dict(zip(names, xs, strict=True)))
    module = module_of(file)
    return lambda *xs: [y.numpy() for y in tree.leaves(module(*map(torch.from_numpy, xs)))]


@pytest.mark.parametrize("suffix", MOSTLY_SLOW)
def test_the_state_goes_in_and_comes_out(suffix, tmp_path):
    run, outputs = written(summing(), file := tmp_path / f"a{suffix}"), []
    for _ in range(2):
        state = np.zeros((1, *description(file)["inputs"][-1]["shape"][1:]), np.float32)
        for obs in (1, 2, 3):
            action, state = run(np.float32([[obs]]), state)
            outputs.append(action.item())
    assert outputs == pytest.approx([1, 3, 6, 1, 3, 6])


@pytest.mark.parametrize("suffix", MOSTLY_SLOW)
def test_an_export_obeys_the_mask(suffix, tmp_path):
    policy = QPolicy(Composite(action_mask=MultiBinary(3)), Discrete(3, start=5), masked=True)
    (actions,) = written(scrambled(policy), tmp_path / f"a{suffix}")(np.eye(3, dtype=np.int8))
    assert actions.tolist() == [5, 6, 7]


@pytest.mark.parametrize("suffix", MOSTLY_SLOW)
def test_all_three_together(suffix, tmp_path):
    specs = Gripper.observation_space, Gripper.action_space
    policy = scrambled(ActorCritic(*specs, masked=True, recurrent="lstm", recurrent_size=4))
    run = written(policy, file := tmp_path / f"a{suffix}")
    assert [(port["name"], port["path"]) for port in description(file)["outputs"]] == [
        ("action_move", ["move"]),
        ("action_switches_0", ["switches", 0]),
        ("action_switches_1", ["switches", 1]),
        ("next_state", []),
    ]
    rng = np.random.default_rng(0)
    obs, state = policy.obs_spec.sample(9, rng=rng), rng.normal(size=(9, 16)).astype(np.float32)
    expected = tree.leaves(policy.step(obs, state))
    for found, wanted in zip(run(*tree.leaves(obs), state), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
