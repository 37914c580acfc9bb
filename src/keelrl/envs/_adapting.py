"""The options of `EnvSource.adapted`, and the adapters that each environment gets for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from keelrl.envs._action_repeat import ActionRepeat
from keelrl.envs._adapter import specs_of
from keelrl.envs._base import Env
from keelrl.envs._episode_log import EpisodeLog
from keelrl.envs._masking import MaskedEnv, lacks_mask
from keelrl.envs._pettingzoo import is_pettingzoo, joint_env
from keelrl.envs._play import agent_specs
from keelrl.specs import MASK, Composite, Spec, discrete_sizes, mask_frames

# Whether to keep episodes for a replay, or what tells that from the observation and action spec.
Replays: TypeAlias = bool | Callable[[Spec, Spec], bool]


@dataclass(frozen=True, slots=True, kw_only=True)
class Adaptation:
    masked: bool = False
    state: bool = False
    replayable: Replays = False
    action_repeat: int = 1

    def apply(self, env: Any, info_keys: Sequence[str] = ()) -> Any:
        """One environment, as a `SerialEnv` takes it. The user's own object is not changed."""
        if is_pettingzoo(env):
            self.refuse_action_repeat("a game of several agents")
            env = joint_env(env, info_keys, masked=self.masked, state=self.state)
        else:
            needs_mask = self._needs_mask(*specs_of(env))
            env = ActionRepeat(env, self.action_repeat) if self.action_repeat > 1 else env
            env = MaskedEnv(env) if needs_mask else env
        replays = self.replayable
        if callable(replays):
            replays = replays(*specs_of(env))
        return EpisodeLog(env) if replays else env

    def refuse_action_repeat(self, kind: str) -> None:
        if self.action_repeat > 1:
            raise ValueError(
                f"action_repeat is for single Python environments, but this is {kind}. Use its own "
                "setting, such as Atari's frameskip or a simulator's decimation, in env_kwargs."
            )

    def check_batch(self, env: Env) -> None:
        """Refuse a batch whose single environments cannot be given the adapter that they need."""
        specs = agent_specs(env).values()
        if not (self.masked and all(mask_frames(*each) is None for each in specs)):
            return
        self._needs_mask(env.obs_spec, env.action_spec)  # which refuses continuous actions
        if (env._inner or env)._vector_env is not None:
            raise ValueError(
                "masked cannot take the masks from a vector environment, whose own resets can "
                "hide the mask of an episode's first or last observation. Give the id or a "
                f"factory of single environments, or put the mask in obs[{MASK!r}]."
            )
        if env.device is not None:
            raise ValueError(
                f"masked is set, but the observations of {env._describe()} hold no action mask, "
                "and a simulator's own resets hide the mask of an episode's last observation. Put "
                f"it in the observation, under {MASK!r}, or leave masked out."
            )
        raise ValueError(
            f"An action mask is needed, but the observations of this batch ({env._describe()}) "
            "hold no action mask. If its environments offer one, make it with masked=True. "
            "Otherwise leave masked out."
        )

    def _needs_mask(self, obs_spec: Spec, action_spec: Spec) -> bool:
        if self.masked and not discrete_sizes(action_spec):
            raise ValueError(
                f"masked is for discrete actions, but these are {action_spec}. Leave masked out."
            )
        return self.masked and lacks_mask(obs_spec, action_spec)


def replays_by_default(obs_spec: Spec, action_spec: Spec, *, is_masked: bool) -> bool:
    """With a mask or nested actions, as the joint actions of several agents are."""
    has_mask = is_masked and mask_frames(obs_spec, action_spec) is not None
    return has_mask or isinstance(action_spec, Composite)
