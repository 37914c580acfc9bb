"""Runs exported files as a user would: from the file and its JSON, without keelrl."""

import json
import warnings
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import torch

from keelrl.export import export_policy

SUFFIXES = (".pt", ".pt2", ".onnx")
# TorchScript takes milliseconds to write, and the others a second or two.
MOSTLY_SLOW = (".pt", *(pytest.param(suffix, marks=pytest.mark.slow) for suffix in SUFFIXES[1:]))


def description(file):
    return json.loads(file.with_name(file.name + ".json").read_text(encoding="utf-8"))


def session_of(file):
    return pytest.importorskip("onnxruntime").InferenceSession(file.read_bytes())


def module_of(file):
    """From an open file, since torch on Windows reads a path in the ANSI code page."""
    with warnings.catch_warnings(), file.open("rb") as stream:
        warnings.simplefilter("ignore")  # torch deprecates TorchScript
        if file.suffix == ".pt":
            return torch.jit._serialization.load(stream)  # `torch.jit.load`, until torch 2.16
        return torch.export.load(stream).module()


def load(file):
    """A function from observations, nested or not, to actions."""
    ports = description(file)["inputs"]

    def arrays(obs):
        return [np.array(reduce(getitem, port["path"], obs), port["dtype"]) for port in ports]

    if file.suffix == ".onnx":
        session = session_of(file)
        names = [port["name"] for port in ports]
        return lambda obs: session.run(["action"], dict(zip(names, arrays(obs), strict=True)))[0]
    module = module_of(file)
    return lambda obs: module(*map(torch.from_numpy, arrays(obs))).numpy()


def require(suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    if suffix == ".pt2" and torch.__version__ < "2.3":
        pytest.skip("this torch cannot write .pt2")


def exported(policy, file):
    require(file.suffix)
    export_policy(policy, file)
    return load(file)


def scrambled(policy):
    """With weights large enough that each part of an observation changes the action."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in policy.parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.copy_(scale * torch.randn(weight.shape, generator=generator))
    return policy


def assert_acts_alike(act, policy, sizes=(1, 4, 200)):
    rng = np.random.default_rng(1)
    for size in sizes:
        obs = policy.obs_spec.sample(size, rng=rng)
        actions, expected = act(obs), policy.act(obs)
        assert actions.shape == expected.shape
        np.testing.assert_allclose(actions, expected, atol=2e-3 if actions.itemsize == 2 else 1e-5)
    assert len(np.unique(expected, axis=0)) > 1, "a constant policy would prove nothing"
    return actions
