"""Shares out replay between another number of learners. Each environment's ring moves whole."""

from collections.abc import Sequence
from typing import Any

from keelrl._storage import State
from keelrl.errors import CheckpointError
from keelrl.nn import Learners
from keelrl.replay import ReplayBuffer


def share_of_rings(states: Sequence[State], learners: Learners, empty: ReplayBuffer) -> State:
    """A state for this learner's `empty` buffer, from the states of all the earlier buffers."""
    own, form, count = empty.state_dict(), states[0]["form"], empty.num_envs
    saved = form["num_envs"] * len(states), form["capacity"] // form["num_envs"]
    if saved != (wanted := (count * learners.count, empty.capacity // count)):
        raise CheckpointError(
            "The saved replay is of {:,} environments with {:,} rows each, but the learners now "
            "have {:,} with {:,}. Use the num_envs and buffer_size that the run began with.".format(
                *saved, *wanted
            )
        )

    def ours(part: str, name: str) -> list[Any]:
        rings = [ring for state in states for ring in state[part][name]]
        return rings[learners.rank * count :][:count]

    picker = own["picker"]
    if "weights" in states[0]["picker"]:
        largest = max(state["picker"]["largest"] for state in states)
        alpha = states[0]["picker"]["alpha"]
        picker = {"alpha": alpha, "largest": largest, "weights": ours("picker", "weights")}
    return own | {
        "hindsight": states[0].get("hindsight", {}),
        "form": form | {"capacity": empty.capacity, "num_envs": count},
        "storage": {name: ours("storage", name) for name in own["storage"]},
        "picker": picker,
    }
