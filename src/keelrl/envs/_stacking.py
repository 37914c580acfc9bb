"""Shows each environment's latest observations together, so that a policy can see motion."""

from functools import partial
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import is_tensor, namespace, rows_of, to_device, to_numpy
from keelrl.envs._atari import AtariEnv
from keelrl.envs._base import Env
from keelrl.records import Step
from keelrl.specs import (
    leaf_specs,
    stacked_spec,
)
from keelrl.tree import Tree

_PROBE_STEPS, _TELLING_CHANGES = 1000, 16


class FrameStack(Env):
    """Gives each part of an observation a first axis of `frames`, with the newest last.

    An episode's first observation stands in for those before it.
    """

    def __init__(self, env: Env, frames: int) -> None:
        super().__init__(stacked_spec(env.obs_spec, frames), env.action_spec, env.num_envs)
        self._inner: Env = env
        self._name, self.frames = env._name, frames
        self.device, self._simulator = env.device, env._simulator
        self._stacks: Tree = None

    def reset(self, *, seed: int | None = None) -> Tree:
        self._stacks = tree.map_leaves(self._repeated, self._inner.reset(seed=seed))
        return tree.copy(self._stacks)

    def step(self, actions: Tree) -> Step:
        step = self._inner.step(actions)
        step.final_obs = tree.map_leaves(_moved_on, self._stacks, step.final_obs)
        restarted = partial(_restarted, step.terminated | step.truncated)
        self._stacks = tree.map_leaves(restarted, step.final_obs, step.obs)
        step.obs = tree.copy(self._stacks)
        return step

    _reset, _step = reset, step  # type: ignore[assignment]  # the inner batch makes the checks

    def state_dict(self) -> dict[str, Any] | None:
        inner = self._inner.state_dict()
        if not inner:
            return inner
        return {"inner": inner, "stacks": [*map(to_numpy, tree.leaves(tree.copy(self._stacks)))]}

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        if state is None or not self._inner.load_state_dict(state.get("inner")):
            return False
        stacks = (to_device(np.array(stack), self.device) for stack in state["stacks"])
        self._stacks = tree.from_leaves(leaf_specs(self.obs_spec), stacks)
        return True

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._inner.call(name, *args, **kwargs)

    def _close(self) -> None:
        self._inner.close()

    def _describe(self) -> str:
        return f"{self._inner._describe()}, {self.frames} frames"

    def _repeated(self, obs: Any) -> Any:
        return namespace(obs).stack([obs] * self.frames, 1)


def require_one_agent(env: Env, frames: int) -> None:
    if frames > 1 and env.agents is not None:
        raise ValueError(
            f"frame_stack is {frames}, but frames cannot be stacked for several agents, who need "
            "not observe at every step. Leave it out, and give them memory with recurrent='gru'."
        )


def slides(env: Env) -> bool:
    """Whether a few steps move its observations along their first axis, as they move a stack.

    The shape alone may say so by chance, as CartPole's four numbers do.
    """
    if isinstance(env, AtariEnv):
        return True
    rng, obs, changes = np.random.default_rng(0), env.reset(seed=0), 0
    for _ in range(_PROBE_STEPS):
        step = env.step(env.action_spec.sample(env.num_envs, rng=rng))
        pairs = list(zip(tree.leaves(obs), tree.leaves(step.final_obs), strict=True))
        if not all(np.array_equal(old[:, 1:], new[:, :-1]) for old, new in pairs):
            return False
        changes += not all(np.array_equal(old, new) for old, new in pairs)
        if changes == _TELLING_CHANGES:
            break
        obs = step.obs
    # Where nothing moved, a plain vector is more likely to be so many sensors.
    return changes > 0 or any(len(leaf.shape) > 1 for leaf in tree.leaves(leaf_specs(env.obs_spec)))


def _moved_on(stacks: Any, newest: Any) -> Any:
    return namespace(stacks).concatenate([stacks[:, 1:], newest[:, None]], 1)


def _restarted(ended: Any, stacks: Any, firsts: Any) -> Any:
    """A copy, in which each ended row holds only the next episode's first observation."""
    if is_tensor(stacks):  # indexing by a mask would wait for the device
        return firsts[:, None].where(rows_of(ended, stacks), stacks)
    stacks = stacks.copy()
    if ended.any():
        stacks[ended] = firsts[ended][:, None]
    return stacks
