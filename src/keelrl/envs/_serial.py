"""A batch of ordinary Gymnasium environments, stepped one after another."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium
import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs._adapter import (
    AdapterError,
    attribute_of,
    close_if_able,
    specs_of,
    unwrapped,
    without_adapters,
)
from keelrl.envs._episode_log import EpisodeLog
from keelrl.envs._infos import FINAL_OBS_KEYS, gathered_info
from keelrl.envs._masking import IN_INFO, IN_METHOD, lacks_mask, mask_method
from keelrl.envs._normalizers import layers
from keelrl.envs._pettingzoo import JointEnv
from keelrl.envs._rows import row_writer, rows_of
from keelrl.envs._tensors import PythonEnv, are_equal
from keelrl.errors import EnvError
from keelrl.records import Step
from keelrl.specs import MASK
from keelrl.tree import Tree

NUMBERS = {float, int, np.float32, np.float64}
FLAGS = {bool, np.bool_}


class SerialEnv(PythonEnv):
    def __init__(self, envs: Sequence[Any], info_keys: Sequence[str]) -> None:
        specs = [specs_of(env) for env in envs]
        for index, other in enumerate(specs):
            if other != specs[0]:
                raise ValueError(
                    f"Environment {index} has the specs {other}, but environment 0 has "
                    f"{specs[0]}. A factory must give the same spaces every time."
                )
        super().__init__(*specs[0], len(envs), outermost=envs[0])
        self._envs = envs
        self._info_keys = info_keys
        self._write_obs = row_writer(self.obs_spec)
        self._has_mask_in_info = False
        self._game = next((each for each in layers(envs[0]) if isinstance(each, JointEnv)), None)
        if self._game:
            self.agents = self._game.agents
            for index, env in enumerate(envs):
                if (names := tuple(map(str, attribute_of(env, "possible_agents")))) != self.agents:
                    raise ValueError(
                        f"Environment {index} has the agents {names}, but environment 0 has "
                        f"{self.agents}. A factory must list them in the same order every time."
                    )

    def state_dict(self) -> dict[str, Any] | None:
        is_in_step = self._steps_taken is not None and not self._is_out_of_step
        if not (is_in_step and isinstance(self._envs[0], EpisodeLog)):
            return None
        return {
            "episodes": [env.saved() for env in self._envs],
            "steps_taken": self._steps_taken,
            "tensor_device": str(self._device) if self._takes_tensors else None,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        return self._is_loaded(self._load(state))

    def _load(self, state: dict[str, Any] | None) -> bool | str:
        if not (state and isinstance(self._envs[0], EpisodeLog)):
            return False
        if len(episodes := state.get("episodes", ())) != self.num_envs:
            return False
        self._steps_taken = None  # in case this is interrupted
        for index, (env, saved) in enumerate(zip(self._envs, episodes, strict=True)):
            if problem := env.replay(saved, state["tensor_device"]):
                return f"Environment {self._first + index} cannot be restored: {problem}"
        self._steps_taken, self._is_out_of_step = state["steps_taken"], False
        if self._steps_taken:  # so a step has shown which form of action they take
            self._start, self._takes_tensors = None, state["tensor_device"] is not None
            self._device = self._device or state["tensor_device"]
        return True

    def _describe(self) -> str:
        inner = unwrapped(self._envs[0])
        name = getattr(inner, "metadata", {}).get("name") if self._game else None
        return str(name or type(inner).__name__)

    def _offered_mask(self) -> str | None:
        if self._game:
            return self._game.offered_mask()
        if not lacks_mask(self.obs_spec, self.action_spec):
            return None
        if self._has_mask_in_info:
            return IN_INFO
        return IN_METHOD if mask_method(self._envs[0]) else None

    def _reset_all(self, seeds: list[int] | None) -> Tree:
        obs = self.obs_spec.zeros(self.num_envs)
        for index in range(self.num_envs):
            self._reset_one(index, obs, **({} if seeds is None else {"seed": seeds[index]}))
        return obs

    def _step_all(self, actions: Tree) -> Step:
        return self._gather(self._results(actions))

    def _results(self, actions: Tree) -> Iterator[Any]:
        for index, action in enumerate(rows_of(actions, self.num_envs)):
            try:
                result = self._envs[index].step(action)
            except AdapterError as error:
                raise self._env_error(index, error) from error.__cause__
            yield result

    def _gather(self, results: Iterable[Any]) -> Step:
        """Check and store each environment's result as it comes, and reset those that ended."""
        final_obs = self.obs_spec.zeros(self.num_envs)
        outcomes, write_obs = [], self._write_obs
        for index, result in enumerate(results):
            if not isinstance(result, tuple) or len(result) != 5:
                raise self._env_error(
                    index,
                    "step must return (obs, reward, terminated, truncated, info). In place of one "
                    "`done` flag, set truncated for a time limit and terminated for any other end.",
                )
            obs, reward, terminated, truncated, info = result
            if not write_obs(final_obs, index, obs):
                self._store_obs(index, final_obs, obs)
            if not (
                type(reward) in NUMBERS and type(terminated) in FLAGS and type(truncated) in FLAGS
            ):
                reward = self._scalar(index, "reward", reward)
                terminated = self._flag(index, "terminated", terminated)
                truncated = self._flag(index, "truncated", truncated)
            outcomes.append((reward, terminated, truncated, info))
        rewards, terminations, truncations, infos = zip(*outcomes, strict=True)

        # Before the resets, which may clear an info dict that the environment reuses.
        info = gathered_info(infos, self._info_keys) if self._info_keys else {}
        if self._key_watch:
            self._key_watch.note(key for each in infos if each for key in each)
        obs = tree.copy(final_obs)
        for index in range(self.num_envs):
            if terminations[index] or truncations[index]:
                if isinstance(infos[index], Mapping):
                    self._read_final_obs(index, infos[index], final_obs, not terminations[index])
                self._reset_one(index, obs)
        return Step(
            obs=obs,
            reward=np.array(rewards, np.float32),
            terminated=np.array(terminations, np.bool_),
            truncated=np.array(truncations, np.bool_),
            final_obs=final_obs,
            info=info,
        )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = []  # all first, so that a missing name changes no environment
        for index, env in enumerate(self._envs):
            try:
                found.append(attribute_of(env, name))
            except AttributeError as error:
                known = {*dir(without_adapters(env)), *dir(unwrapped(env))}
                if name in known:  # a property's own fault
                    raise
                raise self._no_attribute(index, name, known) from error
        return [each(*args, **kwargs) if callable(each) else each for each in found]

    def _visit(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        return list(map(function, self._envs, values))

    def _close(self) -> None:
        with ExitStack() as closing:  # one that fails must not leave the others open
            for env in reversed(self._envs):
                closing.callback(close_if_able, env)

    def _reset_one(self, index: int, obs: Tree, **seed: int) -> None:
        try:
            result = self._envs[index].reset(**seed)
        except AdapterError as error:
            raise self._env_error(index, error) from error.__cause__
        except TypeError as error:
            if _reset_accepts(self._envs[index], seed):
                raise
            remedy = "Declare it as reset(self, *, seed=None, options=None)."
            raise self._env_error(index, f"{error}. {remedy}") from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._env_error(index, "reset must return (obs, info), where info may be {}.")
        self._has_mask_in_info = result[1].get(MASK) is not None
        self._store_obs(index, obs, result[0])

    def _store_obs(self, index: int, batch: Tree, obs: Tree) -> None:
        if not self._write_obs(batch, index, obs):
            tree.put(batch, index, self._cast(obs, (), index))

    def _read_final_obs(self, index: int, info: Any, batch: Tree, is_valued: bool) -> None:
        """An environment that resets itself shows the next episode, and puts the end in `info`."""
        key = next((key for key in FINAL_OBS_KEYS if key in info), None)
        if key is None or info[key] is None or are_equal(info[key], tree.take(batch, index)):
            return
        problem = f"Environment {self._first + index} seems to reset itself, since info[{key!r}] "
        problem += "differs from the observation of its last step. Leave the reset to keelrl."
        stack = layers(self._envs[index])
        if not any(isinstance(layer, gymnasium.ObservationWrapper) for layer in stack):
            with suppress(EnvError):
                self._store_obs(index, batch, info[key])
                is_valued = False
        self._warn("resets itself", problem, when=is_valued)

    def _flag(self, index: int, name: str, value: Any) -> Any:
        if (flag := self._scalar(index, name, value)) not in (False, True):
            raise self._env_error(index, f"{name} must be True or False, but it is {value!r}.")
        return flag

    def _scalar(self, index: int, name: str, value: Any) -> Any:
        if isinstance(value, (float, int, np.number, np.bool_)):
            return value
        array = np.asarray(to_numpy(value))
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise self._env_error(index, f"{name} must be a single number, but it is {value!r}.")
        return array.item()


def _reset_accepts(env: Any, keywords: dict[str, int]) -> bool:
    """Whether `reset` has these parameters, and under wrappers also the two that they pass."""
    if any(isinstance(each, JointEnv) for each in layers(env)):
        keywords = {"seed": 0}  # which every game gets
    env = without_adapters(env)
    calls: list[tuple[Any, dict[str, Any]]] = [(env, keywords)]
    if unwrapped(env) is not env:
        calls.append((unwrapped(env), {"seed": None, "options": None}))
    try:
        for each, given in calls:
            with suppress(ValueError):  # native code need not have a signature
                inspect.signature(each.reset).bind(**given)
    except TypeError:
        return False
    return True
