"""What a run asks of its policy, whatever the policy's class: masks, memory, noise and more.

They reach `Policy.__init__` through a context, so that a user's subclass gets them although its
constructor does not pass them on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from keelrl.specs import Spec, from_json


@dataclass(frozen=True, kw_only=True)
class Traits:
    """
    Attributes:
        fetches_mask: It was asked to be masked, so its environment's mask may lie in `info`.
        gsde_steps: How long a collector holds the noise of gSDE. 0 leaves that to the collector.
        critic_keys: The entries of the environment's observation that make up `critic_obs_spec`,
            and that the policy's own spec lacks.
    """

    masked: bool = False
    fetches_mask: bool = False
    recurrent: str | None = None
    recurrent_size: int = 64
    gsde: bool = False
    gsde_steps: int = 0
    critic_obs_spec: Spec | None = None
    critic_keys: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        stored = vars(self) | {"critic_obs_spec": (spec := self.critic_obs_spec) and spec.to_json()}
        if not self.gsde:  # so that earlier releases can read the file
            del stored["gsde"], stored["gsde_steps"]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Traits":
        spec = stored.get("critic_obs_spec")
        keys = tuple(stored.get("critic_keys", ()))
        return replace(cls(**stored), critic_obs_spec=spec and from_json(spec), critic_keys=keys)


NO_TRAITS = Traits()
asked_traits: ContextVar[Traits] = ContextVar("asked_traits", default=NO_TRAITS)


@contextmanager
def asking_for(traits: Traits) -> Iterator[None]:
    """Give `traits` to each policy that is made within."""
    token = asked_traits.set(traits)
    try:
        yield
    finally:
        asked_traits.reset(token)
