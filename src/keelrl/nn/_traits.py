"""What a run asks of its policy, whatever the policy's class: masks, memory, a central critic.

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
    """`fetches_mask`: it was asked to be masked, so its environment's mask may lie in `info`."""

    masked: bool = False
    fetches_mask: bool = False
    recurrent: str | None = None
    recurrent_size: int = 64
    critic_obs_spec: Spec | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"critic_obs_spec": (spec := self.critic_obs_spec) and spec.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Traits":
        spec = stored.get("critic_obs_spec")
        return replace(cls(**stored), critic_obs_spec=from_json(spec) if spec else None)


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
