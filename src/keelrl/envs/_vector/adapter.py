"""A Gymnasium vector environment in any autoreset mode, made to reset in the same step.

In next-step mode, Gymnasium resets an environment during a step of the others, for which we have
no actions yet. So we reset it underneath the wrappers, show them the step that Gymnasium would
have shown, and undo what that step did to their rows for the other environments.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from keelrl import tree
from keelrl._arrays import is_tensor, to_numpy
from keelrl.envs import _normalizers
from keelrl.envs._infos import FINAL_OBS_KEYS, Info, column_of, entry_of, flags_of, keys_of
from keelrl.envs._masking import IN_INFO, IN_METHOD, lacks_mask, mask_method
from keelrl.envs._pickling import Pickled
from keelrl.envs._tensors import PythonEnv, are_equal, copied
from keelrl.envs._vector import processes
from keelrl.envs._vector.final_obs import (
    GIVE_FINAL_OBS,
    KeepsItsEnding,
    final_arrays,
    final_key,
    keep_endings,
    put_final_obs,
)
from keelrl.envs._vector.partial_reset import reset_some, resets_twice
from keelrl.envs._vector.wrappers import (
    LastingOptions,
    Snapshot,
    expects_reset_mask,
    is_renderer,
    replaced,
)
from keelrl.errors import EnvError
from keelrl.records import Array, Step
from keelrl.specs import MASK, as_spec
from keelrl.tree import Tree

_MODES: dict[Any, Any] = {key: mode for mode in AutoresetMode for key in (mode, mode.value)}
_DECLARE = "metadata['autoreset_mode'] = gymnasium.vector.AutoresetMode"


class _Result(NamedTuple):
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


class VectorAdapter(PythonEnv):
    def __init__(self, env: VectorEnv[Any, Any, Any], info_keys: Sequence[str]) -> None:
        specs = as_spec(env.single_observation_space), as_spec(env.single_action_space)
        super().__init__(*specs, env.num_envs, outermost=env)
        self._env = self._vector_env = env
        self._info_keys = info_keys
        base: Any = env.unwrapped
        self._base, self._is_native = base, not isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        self._wrappers = _normalizers.layers(env)[len(_normalizers.layers(base)) :]
        self._renderers = list(filter(is_renderer, self._wrappers))
        self._mode = declared_mode(env)
        self._resets_through_wrappers = self._mode == AutoresetMode.DISABLED or (
            any(map(expects_reset_mask, self._wrappers))
            and not any("obs_rms" in vars(wrapper) for wrapper in self._wrappers)
            and not resets_twice(base)
        )
        self._bare: _Result  # the last step, as it was underneath the wrappers
        self._has_mask_in_info = False
        self._obs: Tree = None  # that the next step starts from
        self._suspects: list[tuple[Array, Array]] = []  # final observations, and their values
        if isinstance(base, AsyncVectorEnv):
            self._may_keep_statistics = any(
                processes.has_attribute(base, name) for name in _normalizers.KINDS
            )
            if self._mode == AutoresetMode.SAME_STEP:
                self._visit(keep_endings, [None] * self.num_envs)

    def _describe(self) -> str:
        return type(self._base).__name__

    def _offered_mask(self) -> str | None:
        if not lacks_mask(self.obs_spec, self.action_spec):
            return None
        if self._has_mask_in_info:
            return IN_INFO
        if isinstance(self._base, AsyncVectorEnv):
            has_method = processes.has_attribute(self._base, "action_masks")
        else:
            has_method = bool(mask_method(self._env if self._is_native else self._base.envs[0]))
        return IN_METHOD if has_method else None

    def _reset_all(self, seeds: list[int] | None) -> Tree:
        seed: Any = seeds
        if seeds and self._is_native:
            seed = seeds[0] >> 1  # one seed is all that others promise to take; leave room for + i
        result = self._env.reset(seed=seed)
        self._obs, self._suspects = self._own(result[0]), []
        self._has_mask_in_info = isinstance(result[1], Mapping) and MASK in result[1]
        return tree.copy(self._obs)

    def _step_all(self, actions: Tree) -> Step:
        result = self._step_through_wrappers(actions)
        obs = self._own(result.obs)
        terminated = self._column("terminated", result.terminated, np.bool_)
        truncated = self._column("truncated", result.truncated, np.bool_)
        ended = terminated | truncated
        step = Step(
            obs=tree.copy(obs),
            reward=self._column("reward", result.reward, np.float32),
            terminated=terminated,
            truncated=truncated,
            final_obs=tree.copy(obs),
            info=self._info(result.info, ended) if self._info_keys else {},
        )
        if self._key_watch:
            self._key_watch.note(
                keys_of(result.info) | keys_of(entry_of(result.info, "final_info"))
            )
        if self._suspects:
            self._check_suspects(ended)
        if ended.any():
            if self._has_reset_itself(result, step):
                self._read_final_obs(result, step, actions)
            else:
                tree.put(obs, ended, tree.take(self._own(self._restart(ended, actions)), ended))
                step.obs = tree.copy(obs)
            if not self._is_native:
                self._notice_own_resets(step)
        self._obs = obs
        return step

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        env: Any = self._env if hasattr(self._env, "call") else self._env.unwrapped
        if not hasattr(env, "call"):
            raise TypeError(
                f"{env} has no single environments to call {name!r} on. Give keelrl the id or a "
                "factory, or use gymnasium.make_vec(id, vectorization_mode='sync')."
            )
        # Asked first, since AsyncVectorEnv shuts down a worker that lacks the name.
        is_gymnasiums = isinstance(env, (SyncVectorEnv, AsyncVectorEnv))
        if is_gymnasiums and not all(has_name := env.call("has_wrapper_attr", name)):
            raise self._no_attribute(has_name.index(False), name)
        if isinstance(env, AsyncVectorEnv):  # whose plain pickle refuses lambdas
            args = tuple(map(Pickled, args))
            kwargs = {key: Pickled(value) for key, value in kwargs.items()}
        return list(env.call(name, *args, **kwargs))

    def _visit(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        if isinstance(self._base, SyncVectorEnv):
            return list(map(function, self._base.envs, values))
        if isinstance(self._base, AsyncVectorEnv):
            return processes.visit(self._base, function, values)
        return super()._visit(function, values)

    def _close(self) -> None:
        self._env.close()

    def _step_through_wrappers(self, actions: Tree) -> _Result:
        if not self._wrappers:
            self._bare = self._step_bare(self._env.step, actions)
            return self._bare
        own_step = self._base.step

        def recording_step(actions: Any) -> _Result:
            result = self._step_bare(own_step, actions)
            info = result.info  # wrappers change it, and the observations, in place
            if isinstance(info, Mapping):
                info = {k: copied(v) if k in FINAL_OBS_KEYS else v for k, v in info.items()}
            self._bare = result._replace(obs=copied(result.obs), info=info)
            return result

        with replaced(self._base, "step", recording_step):
            return _Result(*self._env.step(actions))

    def _step_bare(self, step: Callable[[Any], Any], actions: Any) -> _Result:
        if self._mode != AutoresetMode.SAME_STEP or not isinstance(self._base, SyncVectorEnv):
            return _Result(*step(actions))
        with replaced(self._base, "envs", list(map(KeepsItsEnding, self._base.envs))):
            return _Result(*step(actions))

    def _show(self, obs: Any, info: Any, actions: Tree, moved: Array) -> tuple[Any, Snapshot]:
        """What the wrappers make of a step with no reward or ending, which only `moved` take."""
        bare = self._bare
        if isinstance(bare.info, Mapping) and isinstance(info, Mapping):
            endings = (*FINAL_OBS_KEYS, "final_info")
            lasting = {k: v for k, v in bare.info.items() if str(k).lstrip("_") not in endings}
            info = {**lasting, **info}
        result = obs, *map(_zeros_like, bare[1:4]), info
        snapshot = Snapshot([] if moved.all() else self._wrappers, self.num_envs)
        with ExitStack() as stack:
            stack.callback(snapshot.restore, ~moved)
            stack.enter_context(replaced(self._base, "step", lambda _: result))
            stack.enter_context(_normalizers.counting_only(self._env, moved))
            for renderer in () if moved[0] else self._renderers:
                stack.enter_context(replaced(renderer, "step", partial(_step_under, renderer)))
            return copied(self._env.step(actions)[0]), snapshot

    def _restart(self, ended: Array, actions: Tree) -> Any:
        """Start new episodes. Only the rows of `ended` in the result mean anything."""
        if not self._wrappers:
            return self._reset_bare(ended)[0]
        if not self._resets_through_wrappers:
            obs, snapshot = self._show(*self._reset_bare(ended), actions, moved=ended)
            if snapshot.shared:
                self._warn(
                    "wrapper state",
                    f"{snapshot.shared[0]} recorded a step in which one environment was reset and "
                    "the others did not move, so it is wrong for those. Keep that state in an "
                    "array with a row for each environment, or wrap each single environment.",
                )
            return obs
        own_reset = self._base.reset

        def masked_reset(*, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
            def reset(**ours: Any) -> Any:  # even if a wrapper has dropped the mask
                given = {} if seed is None else {"seed": seed}
                return own_reset(options={**(options or {}), **ours.get("options", {})}, **given)

            with replaced(self._base, "reset", reset):
                return self._reset_bare(ended)

        with (
            replaced(self._base, "reset", masked_reset),
            _normalizers.counting_only(self._env, ended),
        ):
            return self._env.reset(options=LastingOptions(reset_mask=ended.copy()))[0]

    def _reset_bare(self, ended: Array) -> tuple[Any, Any]:
        if not self._is_native:
            return reset_some(self._base, ended)
        before = copied(self._bare.obs)
        try:
            obs, info = reset_some(self._base, ended)
        except Exception as error:
            if not ended.all():
                raise self._cannot_reset_some(f"with reset_mask it raised {error!r}") from error
            obs, info = self._base.reset()
        if not are_equal(before, obs, ~ended):
            raise self._cannot_reset_some("it ignores reset_mask")
        return obs, info

    def _cannot_reset_some(self, reason: str) -> EnvError:
        return self._env_error(
            None,
            f"{self._describe()} cannot reset single environments ({reason}), so its next step "
            "would not be a real transition. Let reset honour options['reset_mask']. Or reset "
            f"within step, give info['final_obs'], and set {_DECLARE}.SAME_STEP.",
        )

    def _has_reset_itself(self, result: _Result, step: Step) -> bool:
        """A native environment's declaration may be missing or wrong, and its info then tells."""
        if self._mode == AutoresetMode.SAME_STEP or not self._is_native:
            return bool(self._mode == AutoresetMode.SAME_STEP)
        ended, has_final = step.terminated | step.truncated, final_key(result.info) is not None
        if has_final and self._mode is not None:
            final = tree.copy(step.obs)
            with suppress(EnvError):  # then it is something else of that name
                put_final_obs(result.info, ended, final, self._own)
            has_final = not are_equal(final, step.obs)
        if has_final:
            self._mode = AutoresetMode.SAME_STEP
            self._faults["mode"] = (
                f"{self._describe()} resets within the step, as keelrl saw from its info, but does "
                f"not say so. Set {_DECLARE}.SAME_STEP."
            )
        elif self._mode is None:
            self._warn(
                "undeclared mode",
                f"{self._describe()} declares no autoreset mode, so keelrl assumes that an ending "
                f"shows the last observation. If so, set {_DECLARE}.NEXT_STEP. If it shows the "
                "next episode's first, set SAME_STEP there, and give info['final_obs'].",
                when=step.truncated.any(),
            )
        return has_final

    def _read_final_obs(self, result: _Result, step: Step, actions: Tree) -> None:
        ended = step.terminated | step.truncated
        found = None
        if self._wrappers and not are_equal(self._bare.obs, result.obs):
            found = self._wrap_final_obs(result.info, step, actions)
        elif final_key(result.info) is None:  # a wrapper may have dropped it
            found = put_final_obs(self._bare.info, ended, step.final_obs, self._own)
        if found is None:
            found = put_final_obs(result.info, ended, step.final_obs, self._own)
        if (key := final_key(result.info)) not in (None, FINAL_OBS_KEYS[0]):
            self._faults["final key"] = (
                f"The last observation is under info[{key!r}]. keelrl reads it there, but "
                "Gymnasium's wrappers do not. Rename it to 'final_obs'."
            )
        problem = "gives no last observation"
        if self._is_native and are_equal(step.final_obs, step.obs, found):
            arrays, shown = final_arrays(result.info), tree.leaves(result.obs)
            if any(np.may_share_memory(a, to_numpy(b)) for a in arrays for b in shown):
                found[:], problem = False, "overwrites the last observation as it resets"
            elif step.truncated.any():
                self._suspects = [(array, array.copy()) for array in arrays]
        if (lost := ended & ~found).any():
            tree.put(step.final_obs, lost, tree.take(self._obs, lost))
            self._warn(
                "final obs",
                f"{self._describe()} resets within the step, and {problem}. Where an episode is "
                f"truncated, the observation before is valued instead. {GIVE_FINAL_OBS}",
                when=(lost & ~step.terminated).any(),  # no value is taken of a terminal observation
            )

    def _wrap_final_obs(self, info: Any, step: Step, actions: Tree) -> Array | None:
        """Pass the bare ones through wrappers that change observations. None leaves it to them."""
        ended, bare = step.terminated | step.truncated, self._bare
        final_info = entry_of(bare.info, "final_info")
        bare_final = copied(bare.obs)
        try:
            found = put_final_obs(bare.info, ended, bare_final, lambda value, _: value)
            if not found.any():
                return None
            extras = final_info if isinstance(final_info, Mapping) else {}
            obs, snapshot = self._show(bare_final, extras, actions, moved=np.zeros_like(ended))
            doubt = snapshot.changed and f"{snapshot.changed[0]} depends on earlier steps"
            obs = self._own(obs)
        except Exception as error:  # a wrapper that takes only real steps
            obs, doubt = None, f"passing it through them raised {error!r}"
        is_untouched = are_equal(tuple(final_arrays(info)), tuple(final_arrays(bare.info)))
        if doubt and is_untouched:
            self._warn(
                "wrapped final obs",
                f"A vector wrapper changes the observations but not info['final_obs'], and {doubt}."
                " Change that entry in the same way, or wrap each single environment.",
                when=step.truncated.any(),
            )
        if obs is None or (doubt and not is_untouched):
            return None
        tree.put(step.final_obs, found, tree.take(obs, found))
        return found

    def _notice_own_resets(self, step: Step) -> None:
        """Of single environments, which Gymnasium's batch does not expect."""
        info = self._bare.info
        if self._mode == AutoresetMode.SAME_STEP:
            info = entry_of(info, "final_info")
        if (key := final_key(info)) is None:
            return
        reported = tree.copy(step.final_obs)
        with suppress(EnvError):  # then it is something else of that name
            put_final_obs(info, step.terminated | step.truncated, reported, self._own)
        if not are_equal(reported, step.final_obs):
            self._warn(
                "resets itself",
                f"An environment in {self._describe()} seems to reset itself, since info[{key!r}] "
                "differs from the observation of its last step. Truncated episodes are then valued "
                "by the next one's first. Leave the reset to keelrl.",
                when=step.truncated.any(),
            )

    def _check_suspects(self, ended: Array) -> None:
        """Final observations that equalled the first ones are live arrays if they move on."""
        if not ended.any() and not all(are_equal(*pair) for pair in self._suspects):
            self._warn(
                "final obs",
                f"{self._describe()} resets within the step, and overwrites the last observation "
                "as it does, so truncated episodes are valued by the next one's first. "
                + GIVE_FINAL_OBS,
            )
        self._suspects = []

    def _own(self, obs: Tree, batch: tuple[int, ...] | None = None) -> Tree:
        """A checked copy, since a vector environment may reuse its buffers."""
        return tree.copy(self._cast(obs, (self.num_envs,) if batch is None else batch, None))

    def _column(self, name: str, values: Any, dtype: type) -> Array:
        column: Array = np.array(to_numpy(values), dtype)
        if column.shape != (self.num_envs,):
            raise self._env_error(None, f"{name} has shape {column.shape}, not ({self.num_envs},).")
        return column

    def _info(self, info: Any, ended: Array) -> Info:
        values = {key: self._entry(info, key, ended) for key in self._info_keys}
        return Info(values, {key: self._reported(info, key, ended) for key in values})

    def _reported(self, info: Any, key: str, ended: Array) -> Array:
        """Where `_entry` is what an environment gave in this step, and not in its reset."""
        final_info = entry_of(info, "final_info")
        has_moved = final_info is not None and key in keys_of(final_info) | keys_of(self._bare.info)
        now, final = (to_numpy(flags_of(each, key)) for each in (info, final_info))
        reported: Array = np.where(ended & has_moved, final, now)
        return reported

    def _entry(self, info: Any, key: str, ended: Array) -> Array:
        values = column_of(info, key, self.num_envs)
        # In same-step mode an ended environment's own info has moved, and its reset's is on top.
        final_info = entry_of(info, "final_info")
        final = column_of(final_info, key, self.num_envs)
        if values is None:
            return np.zeros(self.num_envs) if final is None else final
        if final is not None:
            values = values.astype(np.result_type(values, final))
            values[ended] = final[ended]
        elif final_info is not None and values.ndim and key in keys_of(self._bare.info):
            values[ended] = 0
        return values


def declared_mode(env: Any) -> Any:
    # The attribute first: some Gymnasium releases share one metadata dict between instances.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return _MODES.get(mode, mode)


def _step_under(wrapper: Any, actions: Any) -> Any:
    return wrapper.env.step(actions)


def _zeros_like(values: Any) -> Any:
    return values.new_zeros(values.shape) if is_tensor(values) else np.zeros_like(values)
