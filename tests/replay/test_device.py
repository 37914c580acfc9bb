"""A buffer on a device, held to the host's, which `test_against_a_list` holds to plain lists."""

from dataclasses import fields
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from capture.programs import needs_gpu, needs_replay
from device_stand_in import device_stand_in
from replay.filling import uncaptured

from keelrl import Rollout, Step, tree
from keelrl._arrays import to_device, to_numpy
from keelrl.replay import Prioritized, ReplayBuffer, Uniform
from keelrl.specs import Box, Composite, Discrete

UNIFORM, PRIORITIZED = Uniform(), Prioritized(alpha=0.7, beta=0.6)
slow = pytest.mark.slow


class Pair:
    """A buffer on the host and one on a device, which are given the same random episodes."""

    def __init__(self, sampler, stack, n_step, *, num_envs=3, ring=9, device="cpu", eager=False):
        axis = (stack,) if stack > 1 else ()
        spec = Composite(
            pixels=Box(0, 255, (*axis, 3), np.uint8),
            more=Composite([Box(0, 1e9, axis, np.float64), Box(0, 4, axis, np.uint16)]),
        )
        self.arguments = ring * num_envs, spec, Discrete(7, start=-3)
        self.options = {"num_envs": num_envs, "n_step": n_step, "frame_stack": stack, "seed": 0}
        self.options |= {"sampler": sampler, "gamma": 0.9, "extras": {"cost": Box(0, 1, (2,))}}
        self.eager, self.rng = eager, np.random.default_rng(ring)
        self.host, self.buffer = self.new(None), self.new(device)
        self.frames = self.rng.integers(1000, size=(num_envs, stack))

    def new(self, device):
        buffer = ReplayBuffer(*self.arguments, **self.options, device=device)
        return uncaptured(buffer) if device and self.eager else buffer

    def observe(self):
        frames = self.frames if self.frames.shape[1] > 1 else self.frames[:, 0]
        pixels = ((frames[..., None] + np.arange(3)) % 256).astype(np.uint8)
        return {"pixels": pixels, "more": (frames / 4, (frames % 5).astype(np.uint16))}

    def play(self):
        count, obs = len(self.frames), self.observe()
        self.frames = np.c_[self.frames[:, 1:], self.rng.integers(1000, size=count)]
        terminated, truncated, by_hand = self.rng.random((3, count)) < 0.12
        step = {"obs": obs, "next_obs": self.observe(), "terminated": terminated}
        step |= {"truncated": truncated, "action": self.rng.integers(-3, 4, count)}
        step |= {"reward": self.rng.random(count, np.float32)}
        # Some episodes begin on the observation that the last one ended on.
        is_new = by_hand | ((terminated | truncated) & (self.rng.random(count) < 0.7))
        self.frames[is_new] = self.rng.integers(1000, size=self.frames[is_new].shape)
        return step | {"extras": {"cost": self.rng.random((count, 2), np.float32)}}

    def rollout(self, steps):
        """As arrays, and as tensors."""
        arrays = tree.map_leaves(lambda *each: np.stack(each), *(self.play() for _ in range(steps)))
        return arrays, tree.map_leaves(lambda leaf: to_device(leaf, self.buffer.device), arrays)

    def extend(self, steps):
        for buffer, values in zip((self.host, self.buffer), self.rollout(steps), strict=True):
            extend(buffer, values)

    def prioritize(self, ids):
        errors = self.rng.normal(0, 2, len(ids)).astype(np.float32)
        self.host.update_priorities(ids, errors)
        self.buffer.update_priorities(ids, to_device(errors, self.buffer.device))

    def check_state(self):
        ours, theirs = self.buffer.state_dict(), self.host.state_dict()
        np.testing.assert_equal(ours["storage"], theirs["storage"])
        assert len(self.buffer) == len(self.host)
        if theirs["picker"]:
            weights = [np.concatenate(state["picker"]["weights"]) for state in (ours, theirs)]
            np.testing.assert_allclose(*weights, rtol=1e-5)

    def check_sample(self):
        batch, storage = self.buffer.sample(16), self.host._storage
        slots = storage.locate(to_numpy(batch.id))
        assert slots.min() >= 0
        expected = storage.read(slots, min(self.host.n_step, storage.ring), 0.9)
        self.host._picker.importance_weights(slots, expected.weight)
        assert_close(batch, expected)
        return batch

    def check_windows(self, burn_in=2):
        """The host is made to pick the windows that the device did."""
        batch, picker = self.buffer._sample_windows(12, 3, burn_in), self.host._picker
        ids, positions = to_numpy(batch.id)[::3], to_numpy(batch.obs.positions)[:, 0]
        numbers, rings = np.divmod(ids, self.host.num_envs)
        picker.pick_windows = lambda *_: (rings, numbers - positions)
        assert_close(batch, self.host._sample_windows(12, 3, burn_in))
        assert batch.obs.window is batch.next_obs.window

    def run(self, rounds):
        earlier = None
        for turn in range(rounds):
            self.extend(1 + turn % 3)
            batch = self.check_sample()
            self.prioritize(batch.id if earlier is None or turn % 2 else earlier)
            earlier = batch.id
            self.check_windows()
            self.check_state()


def extend(buffer, values):
    values = dict(values)
    extras = values.pop("extras")
    buffer.extend(Rollout(raw_action=None, **values), extras=extras)


def parts(batch):
    return tree.map_leaves(to_numpy, {f.name: getattr(batch, f.name) for f in fields(batch)})


def assert_close(batch, expected):
    ours, theirs = (dict(tree.named_leaves(parts(each), "batch")) for each in (batch, expected))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert ours[name].shape == values.shape, name
        np.testing.assert_allclose(ours[name], values, rtol=1e-5 * (values.dtype.kind == "f"))


@pytest.mark.parametrize("sampler", [UNIFORM, PRIORITIZED], ids=repr)
@pytest.mark.parametrize(
    ("stack", "n_step", "num_envs", "ring"),
    [(1, 1, 1, 2), (1, 3, 3, 9), (3, 5, 2, 4), (3, 3, 3, 30)],
)
def test_it_stores_and_samples_what_the_host_does(sampler, stack, n_step, num_envs, ring):
    Pair(sampler, stack, n_step, num_envs=num_envs, ring=ring, eager=True).run(12)


@needs_replay
@pytest.mark.parametrize(
    ("sampler", "stack", "sizes"),
    [
        pytest.param(*case, marks=() if case == (PRIORITIZED, 1, (3, 9)) else slow)
        for case in product([UNIFORM, PRIORITIZED], [1, 3], [(1, 4), (3, 9), (70, 70), (4096, 12)])
    ],
    ids=repr,
)
def test_each_call_is_one_recording_that_does_what_the_host_does(sampler, stack, sizes):
    pair = Pair(sampler, stack, 3, num_envs=sizes[0], ring=sizes[1])
    pair.run(40)
    with torch.inference_mode():
        pair.run(2)
    for name, call in pair.buffer._calls.captured.items():
        is_used = name != "prioritize" or sampler is PRIORITIZED
        assert (name, call.fallback, len(call._entries)) == (name, None, is_used)


@needs_gpu
@pytest.mark.parametrize("sampler", [UNIFORM, PRIORITIZED], ids=repr)
def test_on_cuda_it_does_what_the_host_does(sampler):
    pair = Pair(sampler, 3, 3, num_envs=70, ring=70, device="cuda")
    pair.run(40)
    assert [call.fallback for call in pair.buffer._calls.captured.values()] == [None] * 4
    tensors = pair.rollout(1)[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        extend(pair.buffer, tensors)
        pair.buffer._sample_windows(12, 3, 2)
        batch = pair.buffer.sample(16)
        pair.buffer.update_priorities(batch.id, batch.reward)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.__version__ < "2.1", reason="the stand-in then has no bitwise_and")
@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()], ids=repr)
def test_nothing_waits_for_the_device(sampler):
    with device_stand_in() as device:
        pair = Pair(sampler, 2, 3, ring=30, device="mps")
        buffer, (_, tensors), (_, later) = pair.buffer, pair.rollout(3), pair.rollout(1)
        with device.no_waiting():
            extend(buffer, tensors)
            last = tree.take(later, 0)
            obs, action, extras = (last.pop(key) for key in ("obs", "action", "extras"))
            buffer.add(
                obs, action, Step(obs=None, final_obs=last.pop("next_obs"), **last), extras=extras
            )
            if isinstance(sampler, Prioritized):
                buffer.sampler.beta = 0.9
            batches = buffer.sample(8), buffer._sample_windows(8, 2, 1)
            buffer.update_priorities(batches[0].id, batches[0].reward)
        values = tuple(getattr(batch, f.name) for batch in batches for f in fields(batch))
        assert {leaf.device for leaf in tree.leaves(values)} == {buffer.device}
        assert len(buffer) == 12


def test_a_buffer_on_the_host_copies_tensors_from_a_device():
    with device_stand_in():
        pair = Pair(UNIFORM, 2, 1, device="mps")
        arrays, tensors = pair.rollout(4)
        other = pair.new(None)
        extend(other, tensors)
    extend(pair.host, arrays)
    np.testing.assert_equal(other.state_dict(), pair.host.state_dict())


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("sampler", [UNIFORM, PRIORITIZED], ids=repr)
def test_a_loaded_buffer_continues_bit_for_bit(sampler, eager, tmp_path):
    pair = Pair(sampler, 2, 3, num_envs=8, ring=11, eager=eager)
    pair.run(6)
    pair.buffer.save(tmp_path / "buffer")
    again = pair.new("cpu")
    again.load_state_dict(ReplayBuffer.load(tmp_path / "buffer", device="cpu").state_dict())
    for _ in range(4):
        tensors, batches = pair.rollout(2)[1], []
        for buffer in (pair.buffer, again):
            batch = buffer.sample(16)
            buffer.update_priorities(batch.id, batch.reward)
            extend(buffer, tensors)
            batches.append([parts(batch), parts(buffer._sample_windows(12, 3, 2))])
        np.testing.assert_equal(*batches)
    np.testing.assert_equal(again.state_dict(), pair.buffer.state_dict())


@pytest.mark.parametrize("sampler", [UNIFORM, PRIORITIZED], ids=repr)
def test_the_host_and_a_device_open_each_others_files(sampler, tmp_path):
    pair = Pair(sampler, 3, 3, eager=True)
    for rounds in (1, 5):  # before the rings are full, and after
        pair.run(rounds)
        pair.host.save(tmp_path / "host")
        pair.buffer.save(tmp_path / "device")
        pair.buffer.load_state_dict(ReplayBuffer.load(tmp_path / "host").state_dict())
        pair.host = ReplayBuffer.load(tmp_path / "device")
        assert pair.host.device is None
        assert len(set(pair.buffer.sample(2000).id.tolist())) == len(pair.host)
    pair.run(3)


def test_a_file_of_the_first_format_opens_on_a_device():
    path = Path(__file__).parents[1] / "fixtures/format-1/buffer.safetensors"
    host, buffer = (ReplayBuffer.load(path, device=device) for device in (None, "cpu"))
    np.testing.assert_equal(buffer.state_dict()["storage"], host.state_dict()["storage"])
    assert set(uncaptured(buffer).sample(5000).id.tolist()) == set(host.sample(5000).id)
