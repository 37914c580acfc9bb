"""Shows a batch of tensors as one of arrays, for what is done on the host, such as evaluation."""

from typing import Any

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs._base import Env
from keelrl.envs._infos import map_info
from keelrl.records import Step
from keelrl.tree import Tree


def on_host(env: Env) -> Env:
    """`env`, or a view of it that waits for its device at each step."""
    return env if env.device is None else _OnHost(env)


class _OnHost(Env):
    def __init__(self, env: Env) -> None:
        super().__init__(env.obs_spec, env.action_spec, env.num_envs)
        self._inner: Env = env
        self.agents, self._name, self._simulator = env.agents, env._name, env._simulator
        self._faults, self._warned = env._faults, env._warned

    def reset(self, *, seed: int | None = None) -> Tree:
        obs = self._arrays(self._inner.reset(seed=seed))
        self._steps_taken = 0
        self._require_finite(obs, "obs")
        return obs

    _reset = reset  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any] | None:
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        if is_loaded := self._inner.load_state_dict(state):
            self._steps_taken = self._steps_taken or 0
        return is_loaded

    def _step(self, actions: Tree) -> Step:
        step = self._inner.step(actions)
        return Step(
            obs=self._arrays(step.obs),
            reward=to_numpy(step.reward),
            terminated=to_numpy(step.terminated),
            truncated=to_numpy(step.truncated),
            final_obs=self._arrays(step.final_obs),
            info=map_info(to_numpy, step.info),
        )

    def _arrays(self, obs: Tree) -> Tree:
        return self.obs_spec.cast(tree.map_leaves(to_numpy, obs), (self.num_envs,), name="obs")

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._inner.call(name, *args, **kwargs)

    def _end_key_watch(self) -> None:
        self._inner._end_key_watch()

    def _close(self) -> None:
        self._inner.close()

    def _describe(self) -> str:
        return f"{self._inner._describe()}, seen from the host"
