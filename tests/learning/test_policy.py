import sys

import numpy as np
import pytest
import torch
from torch import nn

import keelrl
from keelrl import load_policy
from keelrl.nn import ActorCritic, Normalizer
from keelrl.nn._encoders import ImageEncoder, OneHot, is_image
from keelrl.nn._torch import require_numpy_bridge, weights_of
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete

SCALAR = Box(-100, 100, (1,))


class Spy(nn.Module):
    def forward(self, obs):
        self.seen = obs
        return obs


def outputting(values, action_spec):
    policy = ActorCritic(SCALAR, action_spec, hidden=[])
    policy.actor[0].weight.data.zero_()
    policy.actor[0].bias.data.copy_(torch.tensor(values))
    return policy


@pytest.mark.parametrize(
    ("action_spec", "outputs", "action"),
    [
        (Box(-2, 2, (1,)), [0.25], [0.5]),
        (Box([0, 0], [10, 10]), [-0.5, 7], [2.5, 10]),
        (Box([-np.inf, 3], [np.inf, np.inf]), [-40, -1], [-40, 3]),
        (Box(-1, 1, (2, 1), np.float64), [0.5, -3], [[0.5], [-1]]),
        (Discrete(3, start=-1), [1, 0, 0], -1),
        (Discrete(3, start=4, dtype=np.uint64), [0, 0, 1], 6),
        (MultiDiscrete([[2], [3]], np.int32, start=[[5], [-1]]), [0, 1, 0, 0, 1], [[6], [1]]),
        (MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_actions_are_ready_for_the_environment(action_spec, outputs, action):
    actions = outputting(outputs, action_spec).act([[0]])
    assert actions.tolist() == [action]
    assert actions.dtype == action_spec.dtype


def test_clipped_actions_stay_inside_float64_bounds():
    spec = Box([-0.1, -0.1, 0.1], 0.1, (3,), np.float64)
    assert spec.contains(outputting([5, -5, 0], spec).act([[0]])[0])


def test_the_network_sees_normalized_observations_after_saving_and_loading(tmp_path):
    policy = ActorCritic(SCALAR, Discrete(2), network=Spy(), normalize_obs=True)
    policy.update_normalizers(np.array([[8], [12]]))
    policy.save(tmp_path / "policy.safetensors")
    spy = Spy()
    loaded = load_policy(tmp_path / "policy.safetensors", network=spy)
    loaded.act([[14]])
    assert loaded.encoder.seen.tolist() == [[2]]
    assert loaded.encoder is not spy  # or loading another run would change this policy


def test_running_statistics_are_those_of_everything_seen():
    values = np.random.default_rng(0).normal([1e4, -3], [2, 0.01], (500, 2))
    normalizer = Normalizer((2,))
    for part in np.split(values, [1, 1, 40, 300]):
        normalizer.update(part)
    assert normalizer.mean.tolist() == pytest.approx(values.mean(0), rel=1e-6)
    assert normalizer.std.tolist() == pytest.approx(values.std(0), rel=1e-3)
    assert normalizer(torch.tensor([1e9, -1e9])).tolist() == [10, -10]
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        normalizer.update(np.zeros((2, 3)))


def test_acting_changes_nothing_and_repeats_with_a_generator():
    policy = ActorCritic(SCALAR, Box(-1, 1, (2,)), normalize_obs=True)
    before, torch_rng, obs = weights_of(policy), torch.get_rng_state(), np.ones((5, 1))
    draws = [policy.act(obs, False, rng=np.random.default_rng(seed)) for seed in (0, 0, 1)]
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != draws[2]).any()
    np.testing.assert_equal(weights_of(policy), before)
    assert torch.get_rng_state().equal(torch_rng)


def test_own_networks_get_bytes_for_images_and_normalized_floats_for_vectors():
    class Reader(Spy):
        def forward(self, obs):
            return super().forward(obs)["speed"], torch.zeros(len(obs["speed"]), 7)

    spec = Composite(
        speed=Box(0, 9, (1,), np.int16), eye=Box(0, 255, (8, 8), np.uint8), gear=Discrete(3)
    )
    policy = ActorCritic(spec, Discrete(2), network=lambda _: Reader(), normalize_obs=True)
    policy.update_normalizers(spec.zeros(2) | {"speed": np.array([[0], [4]])})
    policy.act(spec.zeros(1))
    seen = policy.encoder.seen
    assert (seen["eye"].dtype, seen["gear"].dtype) == (torch.uint8, torch.int64)
    assert seen["speed"].tolist() == [[-1]]
    assert (policy.actor[0].in_features, policy.critic[0].in_features) == (1, 7)


def test_choices_become_one_hot_blocks():
    encoder = OneHot(MultiDiscrete([2, 3], start=[5, -1]))
    assert encoder(torch.tensor([[6, -1], [5, 1]])).tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("shape", "channels", "sides"),
    [
        ((4, 84, 84), 4, (84, 84)),
        ((40, 50, 3), 3, (40, 50)),
        ((17, 8, 8), 17, (8, 8)),
        ((9, 12), 1, (9, 12)),
        ((2, 10, 11, 3), 6, (10, 11)),
    ],
)
def test_images_are_read_in_any_layout_and_scaled_to_one(shape, channels, sides):
    encoder = ImageEncoder(Box(0, 255, shape, np.uint8))
    frames = torch.zeros(2, *shape, dtype=torch.uint8)
    frames.view(2, -1)[:, -1] = 255
    assert encoder(frames).shape == (2, 512 if min(sides) >= 36 else 128)
    encoder.layers = Spy()
    seen = encoder(frames)
    assert seen.shape == (2, channels, *sides)
    assert seen[0, -1, -1, -1] == seen[0].sum() == 1


@pytest.mark.parametrize("high", [0, 127])
def test_signed_images_are_scaled_by_the_larger_bound(high):
    encoder = ImageEncoder(Box(-128, high, (1, 8, 8), np.int8))
    encoder.layers = Spy()
    assert encoder(torch.full((1, 1, 8, 8), -128.0)).unique().tolist() == [-1]


def test_small_grids_and_float_matrices_are_not_images():
    assert not is_image(Box(0, 255, (7, 7, 3), np.uint8))
    assert not is_image(Box(0, 1, (30, 30)))


def test_views_that_torch_cannot_wrap_are_accepted():
    policy, obs = ActorCritic(SCALAR, SCALAR), np.float32([[1], [2]])
    assert policy.act(obs[::-1]).tolist() == policy.act(np.float32([[2], [1]])).tolist()
    assert policy.act(np.broadcast_to(obs, (2, 1))).shape == (2, 1)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.zeros(3), "act takes a batch"),
        (np.zeros((2, 4)), r"obs has shape \(2, 4\)"),
        (np.full((2, 3), np.nan), "obs holds NaN"),
    ],
)
def test_wrong_observations_are_refused(obs, message):
    with pytest.raises(ValueError, match=message):
        ActorCritic(Box(0, 1, (3,)), Discrete(2)).act(obs)


@pytest.mark.parametrize("spec", [Box(0, 5, (1,), np.int64), Composite(a=Box(0, 5, (), np.int64))])
def test_an_unsupported_action_space_names_the_remedy(spec):
    with pytest.raises(TypeError, match=r"not supported.*MultiDiscrete"):
        ActorCritic(SCALAR, spec)


def test_a_network_that_returns_no_features_is_refused():
    with pytest.raises(ValueError, match=r"returned \(3,\).*\[batch, n\]"):
        ActorCritic(SCALAR, Discrete(2), network=nn.Flatten(0))


def test_a_torch_that_cannot_use_this_numpy_gets_the_mending_command(monkeypatch, capsys):
    def refuse(_):
        print("Traceback (most recent call last):", file=sys.stderr)  # as NumPy does
        raise RuntimeError("Numpy is not available")

    monkeypatch.setattr(torch, "from_numpy", refuse)
    require_numpy_bridge.cache_clear()
    with pytest.raises(ImportError, match=r"-m pip install .numpy<2."):
        require_numpy_bridge()
    assert not capsys.readouterr().err


def test_updates_too_small_for_float32_still_add_up():
    normalizer = Normalizer()
    normalizer.update(np.full(10**6, 300.0))
    for _ in range(1000):
        normalizer.update([301.0])
    assert normalizer.mean.item() == pytest.approx(300.001, abs=5e-5)


def test_empty_parts_of_an_observation_are_harmless():
    spec = Composite(a=Composite({}), b=Box(0, 1, (0,)), c=Discrete(2))
    assert ActorCritic(spec, Discrete(2), normalize_obs=True).act(spec.zeros(3)).shape == (3,)


@pytest.mark.parametrize(
    ("spec", "obs"),
    [(SCALAR, [0.5]), (Composite(gear=Discrete(3), x=SCALAR), {"gear": 1, "x": [0.5]})],
)
def test_the_advice_for_a_single_observation_works_as_written(spec, obs):
    policy = ActorCritic(spec, Discrete(2))
    with pytest.raises(ValueError, match="act takes a batch") as refusal:
        policy.act(obs)
    batch = eval(
        str(refusal.value).partition("axis: ")[2], {"keelrl": keelrl, "np": np, "obs": obs}
    )
    assert policy.act(batch).shape == (1,)


@pytest.mark.parametrize("obs_spec", [Discrete(3), Box(-1, 1, (2, 2))])
@pytest.mark.parametrize(
    "action_spec", [Discrete(3, start=1), MultiDiscrete([[2, 3]] * 2), Box(0, 4, (2, 1))]
)
def test_a_policy_takes_a_rollouts_two_leading_axes(obs_spec, action_spec):
    policy = ActorCritic(obs_spec, action_spec, hidden=[4], seed=0)
    obs = policy.to_tensors(obs_spec.sample((5, 2), rng=np.random.default_rng(0)))

    def results(obs):
        distribution, value = policy.distribution_and_value(obs)
        action = policy(obs)
        log_prob = distribution.log_prob(policy.to_raw_action(action))
        return action, log_prob, distribution.entropy(), value

    expected = [flat.unflatten(0, (5, 2)) for flat in results(obs.flatten(0, 1))]
    torch.testing.assert_close(list(results(obs)), expected)
