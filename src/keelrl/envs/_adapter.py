"""What keelrl puts around one environment, so that any batch can hold it."""

from typing import Any

import gymnasium

from keelrl.envs._normalizers import layers
from keelrl.specs import as_spec


class AdapterError(Exception):
    """The environment inside misbehaved. Its batch adds which one it was, and when."""


class Adapter(gymnasium.Env[Any, Any]):
    """Like `gymnasium.Wrapper`, which takes only environments of Gymnasium's own class."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def unwrapped(self) -> Any:
        return unwrapped(self.env)

    def get_wrapper_attr(self, name: str) -> Any:
        return attribute_of(self.env, name)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        close_if_able(self.env)


def attribute_of(env: Any, name: str) -> Any:
    """That of the outermost wrapper which has it, or else the environment's own."""
    if hasattr(env, "get_wrapper_attr"):
        return env.get_wrapper_attr(name)
    try:
        return getattr(env, name)
    except AttributeError:
        for layer in (*reversed(layers(env)[:-1]), unwrapped(env)):
            if hasattr(layer, name):
                return getattr(layer, name)
        raise


def without_adapters(env: Any) -> Any:
    """The environment as the user gave it, with their own wrappers."""
    while isinstance(env, Adapter):
        env = env.env
    return env


def close_if_able(env: Any) -> None:
    """An environment need not derive from Gymnasium's, which is where most get `close` from."""
    if hasattr(env, "close"):
        env.close()


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def specs_of(env: Any) -> tuple[Any, Any]:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise TypeError(f"{type(env).__name__} has no {name}. Set it in __init__.")
    return as_spec(env.observation_space), as_spec(env.action_space)
