"""Notices an entry of `info_keys` that no environment ever reports."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from keelrl._support import nearest_name
from keelrl.records import Array

_MOST_LISTED = 20


class KeyWatch:
    """A key may appear only at an episode's end, so a verdict waits for one in each environment."""

    _MOST_STEPS = 10_000  # for environments whose episodes never end

    def __init__(self, keys: Iterable[str], num_envs: int) -> None:
        self.missing = set(keys)
        self.seen: set[str] = set()
        self._has_ended = np.zeros(num_envs, np.bool_)
        self._steps = self._keys_compared = 0

    def note(self, keys: Iterable[Any]) -> None:
        self.seen.update(key for key in keys if isinstance(key, str))
        self.missing -= self.seen

    def verdicts(self, ended: Array) -> dict[str, str]:
        """After a step: a message for each key that has now been waited for long enough."""
        self._has_ended |= ended
        self._steps += 1
        if self._has_ended.all() or self._steps == self._MOST_STEPS:
            return self.last_verdicts()
        if self._keys_compared == len(self.seen):
            return {}
        self._keys_compared = len(self.seen)
        return self._give_up_on([key for key in self.missing if self._is_typo(key)])

    def last_verdicts(self) -> dict[str, str]:
        return self._give_up_on(list(self.missing) if self._steps else [])

    def _is_typo(self, key: str) -> bool:
        nearest = nearest_name(str(key), self._known())
        return nearest is not None and abs(len(nearest) - len(str(key))) <= 1

    def _known(self) -> list[str]:
        """Without the masks and the endings that a vector environment adds."""
        masks = {f"_{key}" for key in self.seen}
        return sorted(self.seen - masks - {"final_obs", "final_info"})

    def _give_up_on(self, keys: list[str]) -> dict[str, str]:
        self.missing.difference_update(keys)
        known, messages = self._known(), {}
        for key in sorted(keys, key=str):
            nearest = nearest_name(str(key), known)
            advice = f"Did you mean {nearest!r}?" if nearest else "Check the name."
            messages[key] = (
                f"info_keys names {key!r}, which no step has reported. {advice} "
                f"The keys so far: {', '.join(known[:_MOST_LISTED]) or 'none'}."
            )
        return messages
