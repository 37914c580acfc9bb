"""Atari games on ale-py's own vector environment, with the standard preprocessing."""

import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from keelrl import tree
from keelrl._support import require, unknown_name
from keelrl.envs._base import Env
from keelrl.envs._roms import loadable_rom
from keelrl.records import Array, Step
from keelrl.specs import as_spec

_FRAMES_A_STEP = 4
_MOST_SERVES = 30  # one in four is missed
_INFO_KEYS = ("lives", "frame_number", "episode_frame_number")
_ID = re.compile(r"ALE/.*|\w+NoFrameskip(-v\d+)?")
_SETTINGS = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def register_if_named(env_id: str) -> None:
    """ale-py registers its ids when it is imported."""
    if _ID.fullmatch(env_id):
        require("ale_py", extra="atari", purpose=env_id)
    elif env_id not in gymnasium.registry and env_id.endswith(("-v0", "-v4")):  # as in Pong-v4
        with suppress(ImportError):
            import_module("ale_py")


def is_atari(env_id: str) -> bool:
    """Whether this is a game with no settings that ale-py's vector environment lacks."""
    spec = gymnasium.registry.get(env_id.rpartition(":")[2])
    return (
        spec is not None
        and spec.entry_point == "ale_py.env:AtariEnv"
        and spec.kwargs.keys() <= {"game", "frameskip", *_SETTINGS}
        and not (spec.additional_wrappers or spec.max_episode_steps)
    )


@dataclass(frozen=True)
class Game:
    """A ROM, with the sticky actions, action set and time limit of an id."""

    rom: str
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"the Atari game {self.rom}"

    @classmethod
    def of(cls, env_id: str) -> "Game":
        given = gymnasium.registry[env_id.rpartition(":")[2]].kwargs
        # As AtariEnv has them, and not its vector twin, for an id that leaves them out.
        settings = {"repeat_action_probability": 0.25, "frameskip": _FRAMES_A_STEP}
        settings |= {name: given[name] for name in _SETTINGS if given.get(name) is not None}
        if isinstance(skip := given.get("frameskip"), tuple):
            raise ValueError(
                f"{env_id} skips a random number of frames, which ale-py's vector environment "
                "cannot. Use the game's ALE/...-v5 or ...NoFrameskip-v4 id."
            )
        if skip not in (None, 1):  # an id that skips none leaves it to the preprocessing
            settings["frameskip"] = skip
        return cls(given["game"], settings)

    def customized(self, kwargs: Mapping[str, Any], *, is_wrapped: bool) -> "Game":
        """With other settings. `frameskip` is then that of the preprocessing."""
        advice = "For more, give a factory that makes the game with gymnasium.make and wraps it."
        if is_wrapped:
            raise ValueError(f"An Atari id runs inside ale-py, where no wrapper can go. {advice}")
        for key in kwargs:
            if key not in (known := ("frameskip", *_SETTINGS)):
                raise ValueError(f"{unknown_name('argument of an Atari id', key, known)} {advice}")
        return Game(self.rom, self.settings | dict(kwargs))


class AtariEnv(Env):
    """Whole games with their true scores, as stacks of four 84 by 84 grey frames.

    Rewards are clipped and lives made episodes in the collector, since ale-py's own
    `episodic_life` restarts the game when it resets in the same step.
    """

    def __init__(
        self, game: Game, num_envs: int, info_keys: Sequence[str] = (), **options: Any
    ) -> None:
        for key in info_keys:
            if key not in _INFO_KEYS:
                raise ValueError(unknown_name("info key of Atari", key, _INFO_KEYS))
        self.game, self._info_keys = game, info_keys
        cleanup = ExitStack()
        self._clean_up = weakref.finalize(self, cleanup.close)
        with loadable_rom(game.rom, cleanup):
            # We reset, so that an ending's info and observation are not the next game's.
            self._games = import_module("ale_py.vector_env").AtariVectorEnv(
                game.rom, num_envs, reward_clipping=False, **game.settings, **options
            )
        spaces = self._games.single_observation_space, self._games.single_action_space
        super().__init__(as_spec(spaces[0]), as_spec(spaces[1]), num_envs)

    def _describe(self) -> str:
        return "ale-py"

    def _reset(self, seeds: list[int] | None) -> Array:
        obs: Array = self._games.reset(seed=None if seeds is None else np.array(seeds))[0]
        return self._served(obs, np.ones(self.num_envs, np.bool_))

    def _served(self, obs: Array, started: Array) -> Array:
        """Start again each game of Breakout that shows no ball, since it waits for FIRE.

        ale-py presses FIRE for one frame of a reset, and a sticky action may take that frame.
        """
        if self.game.rom != "breakout" or not self.game.settings["repeat_action_probability"]:
            return obs
        height, width = obs.shape[2:4]
        rows, columns = slice(height // 2, height * 4 // 5), slice(width // 10, width * 9 // 10)
        for _ in range(_MOST_SERVES):
            court = obs[:, -1, rows, columns]  # between the bricks, the walls and the paddle
            started = started & ~court.reshape(self.num_envs, -1).any(axis=1)
            if not started.any():
                break
            obs = self._games.reset(options={"reset_mask": started})[0]
        return obs

    def _step(self, actions: Array) -> Step:
        final_obs, reward, terminated, truncated, info = self._games.step(actions)
        ended = terminated | truncated
        if ended.any():
            obs = self._served(self._games.reset(options={"reset_mask": ended})[0], ended)
        else:
            obs = tree.copy(final_obs)
        return Step(
            obs=obs,
            reward=reward.astype(np.float32),
            terminated=terminated,
            truncated=truncated,
            final_obs=final_obs,
            info={key: info[key] for key in self._info_keys},
        )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        raise TypeError(
            f"An Atari batch runs inside ale-py, and has no Python environments to call {name!r} "
            "on. Give a factory that makes the game with gymnasium.make and wraps it."
        )

    def _close(self) -> None:
        del self._games  # which ends its threads
        self._clean_up()


class ColourTwin(Env):
    """Plays `env`, and beside it the same game on the whole screen, which `env` cannot show."""

    def __init__(self, env: AtariEnv) -> None:
        super().__init__(env.obs_spec, env.action_spec, env.num_envs)
        screen = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
        self._env, self._twin = env, AtariEnv(env.game, env.num_envs, (), **screen)
        self.frames_a_second: float = 60 / env.game.settings["frameskip"]

    def frame(self) -> Array:
        frame: Array = self._screens[0, 0]
        return frame

    def _reset(self, seeds: list[int] | None) -> Array:
        self._screens = self._twin._reset(seeds)
        return self._env._reset(seeds)

    def _step(self, actions: Array) -> Step:
        self._screens = self._twin._step(actions).final_obs
        return self._env._step(actions)

    def _close(self) -> None:
        self._twin.close()
