"""One environment, with a way to see it in colour."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from keelrl._support import missing, variables_set
from keelrl.envs._adapter import close_if_able, unwrapped, without_adapters
from keelrl.envs._adapting import Adaptation
from keelrl.envs._atari import AtariEnv, ColourTwin
from keelrl.envs._base import Env
from keelrl.envs._batch import parameters_of
from keelrl.envs._customizing import CustomizedFactory
from keelrl.envs._ids import Registered
from keelrl.envs._pettingzoo import TurnBasedGame
from keelrl.envs._serial import SerialEnv
from keelrl.errors import EnvError
from keelrl.records import Array, Step
from keelrl.tree import Tree

_MODE = "rgb_array"
_USUAL_RATE = 30
_SCREEN_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")


@dataclass(frozen=True, slots=True)
class Camera:
    env: Env
    frame: Callable[[], Array]  # of `final_obs` after a step; `[height, width, 3]` of uint8
    frames_a_second: float


@contextmanager
def filming(
    batch: AbstractContextManager[Env], factory: Any, adaptation: Adaptation
) -> Iterator[Camera]:
    """Film a `batch` of one. Its `factory`, if it has one, can make it anew with a render mode."""
    with ExitStack() as stack:
        env = stack.enter_context(batch)
        if isinstance(env, AtariEnv):
            twin = stack.enter_context(closing(ColourTwin(env)))
            yield Camera(twin, twin.frame, twin.frames_a_second)
            return
        single: Any = without_adapters(env._envs[0]) if isinstance(env, SerialEnv) else None
        metadata = getattr(single, "metadata", {})
        if getattr(single, "render_mode", None) != _MODE:
            if _MODE not in metadata.get("render_modes", ()):
                raise ValueError(
                    "The environment draws no pictures. A video needs a single Gymnasium or "
                    f"PettingZoo environment with {_MODE!r} in its metadata['render_modes']."
                )
            if factory is not None and _takes_render_mode(factory, env):
                stack.close()
                single = factory(render_mode=_MODE)
                stack.callback(close_if_able, single)
            if getattr(single, "render_mode", None) != _MODE:
                unwrapped(single).render_mode = _MODE  # most read it only when they draw
        _follow_the_body(unwrapped(single))
        drawn = _Drawn(adaptation.apply(single))
        rate = (metadata.get("render_fps") or _USUAL_RATE) / adaptation.action_repeat
        yield Camera(drawn, drawn.frame, rate)


def _takes_render_mode(factory: Callable[..., Any], made: Env) -> bool:
    factory = factory.inner if isinstance(factory, CustomizedFactory) else factory
    factory = factory.creator() if isinstance(factory, Registered) else factory
    parameters = parameters_of(factory)
    # PettingZoo's factories pass on whatever keywords they get.
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return "render_mode" in parameters or (takes_any and made.agents is not None)


class _Drawn(SerialEnv):
    """Draws an episode's end before the reset wipes it."""

    def __init__(self, single: Any) -> None:
        super().__init__([single], ())
        self._ending: Array | None = None
        if isinstance(self._game, TurnBasedGame):
            self._game.before_retiring = self._draw_ending

    def frame(self) -> Array:
        return _render(self._envs[0]) if self._ending is None else self._ending

    def _reset_all(self, seeds: list[int] | None) -> Tree:
        obs, self._ending = super()._reset_all(seeds), None
        return obs

    def _step_all(self, actions: Tree) -> Step:
        self._ending = None
        step = super()._step_all(actions)
        if not (step.terminated[0] or step.truncated[0]):
            self._ending = None
        return step

    def _reset_one(self, index: int, obs: Array, **seed: int) -> None:
        self._draw_ending()
        super()._reset_one(index, obs, **seed)

    def _draw_ending(self) -> None:
        if self._steps_taken and self._ending is None:
            self._ending = _render(self._envs[0])


def _follow_the_body(env: Any) -> None:
    """Gymnasium 1.4 leaves MuJoCo's camera standing, and a good agent soon runs out of view."""
    if hasattr(env, "mujoco_renderer") and env.camera_id is None and env.camera_name is None:
        with suppress(KeyError):  # the model has no such camera
            env.mujoco_renderer.camera_id = env.model.camera("track").id


def _render(env: Any) -> Array:
    # MuJoCo's first choice needs a screen, and fails too late for it to try another.
    is_settled = sys.platform != "linux" or any(map(os.environ.get, _SCREEN_VARIABLES))
    try:
        with variables_set({} if is_settled else {"MUJOCO_GL": "egl"}):
            frame = np.asarray(env.render())
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing("video", "Drawing this environment") from error
    except Exception as error:
        if not hasattr(unwrapped(env), "mujoco_renderer"):
            raise
        raise EnvError(
            f"MuJoCo cannot draw here ({error}). With no screen it needs EGL (libegl1 on Debian), "
            "or OSMesa (libosmesa6) and MUJOCO_GL=osmesa."
        ) from error
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise EnvError(
            f"render gave {frame.dtype} of shape {frame.shape}, and not uint8 of [height, width, "
            f"3]. Make the environment with render_mode={_MODE!r}."
        )
    return np.array(frame[..., :3])  # a copy, since it may draw on the same array again
