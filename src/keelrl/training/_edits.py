"""Which settings may change once a run has begun, in its config.toml or by a trainer's loop."""

import warnings
from collections.abc import Mapping
from typing import Any

from keelrl.errors import CheckpointError

# What the networks, optimizers, collector and buffer are built from.
FIXED_WHILE_RUNNING = {
    *("hidden", "critic_hidden", "activation", "normalize_obs", "log_std", "dueling"),
    *("optimizer", "max_grad_norm", "rollout_steps", "capture", "action_noise"),
    *("buffer_size", "n_step", "frame_stack", "mmap_dir", "prioritized", "priority_alpha"),
    *("hindsight", "hindsight_share", "masked", "recurrent", "recurrent_size", "central_critic"),
    *("critic_keys", "adaptive_kl", "gsde", "gsde_steps", "max_actor_learning_rate"),
}
# These can change what the saved numbers mean and leave their shapes, so loading would not notice.
_FIXED_FOR_GOOD = "activation", "frame_stack"
_STILL_IN_THE_CHECKPOINT = {
    "log_std": "It only sets where learning starts, so it has no effect.",
    "action_repeat": "The value estimates, and any replay buffer, still have steps as they were.",
    "clip_reward": "The value estimates, and any replay buffer, still hold rewards as they were.",
    "episodic_life": "The value estimates, and any replay buffer, still end episodes as before.",
    "normalize_reward": "The critic's values are still in the old units, and must be relearned.",
    "reward_scale": "The critics' values are still in the old units, and must be relearned.",
}


def remembered(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that its checkpoints keep, for `check_edits`."""
    names = (*_FIXED_FOR_GOOD, *_STILL_IN_THE_CHECKPOINT)
    return {name: settings[name] for name in names if name in settings}


def check_edits(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, now in remembered(settings).items():
        if (before := saved.get(name, now)) == now:
            continue
        edit = f"The run was trained with {name} = {before!r}, but config.toml has {now!r}."
        if name in _FIXED_FOR_GOOD:
            raise CheckpointError(
                f"{edit} The saved weights would be another network. Put it back, or start anew."
            )
        warnings.warn(f"{edit} {_STILL_IN_THE_CHECKPOINT[name]}", RuntimeWarning, stacklevel=2)
