"""Tells an environment's author what is wrong with it."""

import copy
import pickle
import random
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from keelrl import tree
from keelrl._support import whole_number
from keelrl.envs._adapter import without_adapters
from keelrl.envs._base import Env, EnvWarning
from keelrl.envs._on_host import on_host
from keelrl.envs._play import SEED, Play, agent_specs, play
from keelrl.envs._serial import SerialEnv
from keelrl.envs._source import EnvSource
from keelrl.envs._statistics import frozen_statistics, pooled_statistics, read_statistics
from keelrl.envs._tensors import are_equal, copied
from keelrl.envs._vector.adapter import VectorAdapter
from keelrl.errors import EnvError
from keelrl.specs import MASK, Box, discrete_sizes, leaf_specs, mask_frames

_HARMLESS_UNTIL_WARNED = ("undeclared mode", "wrapped final obs")
_STEPS_OF_TWO_COPIES = 100
_FEW_EPISODES = 3


@dataclass
class Findings:
    """Each is kept by its kind, so that one fault is not listed at every step.

    Attributes:
        problems: What breaks Gymnasium's interface, or would harm learning.
        notes: What is allowed, but is often a mistake or has a consequence.
    """

    problems: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    steps: int = 0
    episodes: int = 0

    def list_problems(self) -> str:
        count = f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)}"
        listed = "".join(f"\n- {problem}" for problem in self.problems.values())
        return f"The environment has {count}:{listed}"


def check_env(env: Any, *, steps: int = 1000, info_keys: Sequence[str] = ()) -> None:
    """Check that an environment follows the Gymnasium interface and its own spaces.

    It plays random actions twice from the same seed. It checks what `reset` and `step` return,
    the shapes, dtypes and bounds, that nothing is NaN, that each episode's last observation
    arrives, that both plays give the same results, and that two copies share no state.
    It obeys an action mask, and takes PettingZoo's environments and simulators of tensors too.
    `keelrl check` does the same, and also notes what is allowed but often a mistake.

    Args:
        env: Anything that `make_env` takes.
        steps: The number of steps in each play.
        info_keys: Entries that the environment should report in its `info`.

    Raises:
        EnvError: The environment has problems. The message lists them.
    """
    findings = examine_env(env, steps=steps, info_keys=info_keys)
    if findings.problems:
        raise EnvError(findings.list_problems())


def examine_env(env: Any, *, steps: int, info_keys: Sequence[str]) -> Findings:
    """All that `check_env` finds, with the notes."""
    steps = whole_number("steps", steps, at_least=1)
    source, found = EnvSource.of(env).adapted(state=True), Findings()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EnvWarning)  # they are listed instead
        with ExitStack() as opened:
            try:
                batch = opened.enter_context(source.open(info_keys=info_keys))
                if _is_mask_outside(batch, found):
                    opened.close()
                    source = source.adapted(masked=True)
                    batch = opened.enter_context(source.open(info_keys=info_keys))
            except EnvError as error:  # a game is tried out as it is opened
                found.problems["fault"] = str(error)
                return found
            # A vector environment under a conversion to tensors is best examined as it is.
            is_converted = batch.device is not None and isinstance(batch._inner, VectorAdapter)
            view: Any = batch._inner if is_converted else on_host(batch)
            first = _examine_batch(view, steps, found, batch.device)
        if first and isinstance(batch, SerialEnv) and not (source.is_live or found.problems):
            _examine_two_copies(source, first, found)
    return found


def _is_mask_outside(batch: Env, found: Findings) -> bool:
    """Whether it must be opened anew, with its mask in the observation, to play legal moves."""
    if not (isinstance(batch, SerialEnv) and discrete_sizes(batch.action_spec)):
        return False
    with _held_still(batch):
        batch.reset(seed=SEED)
    if offer := batch._offered_mask():
        found.notes["mask"] = (
            f"There is an action mask in {offer}, which these plays obeyed. To train with it, "
            "pass masked=True or --masked."
        )
    return offer is not None


def _examine_batch(batch: Env, steps: int, found: Findings, device: Any) -> Play | None:
    statistics, first = read_statistics(batch), None
    try:
        with _held_still(batch):
            first = play(batch, steps, found.problems)
            found.steps, found.episodes = steps * batch.num_envs, len(first.lengths)
            second = play(batch, steps, found.problems)
            batch._end_key_watch()
            batch._settle()
            if (where := first.departure_of(second)) and device is not None:
                # A GPU's physics need not repeat itself, however it is seeded.
                (found.problems if device.type == "cpu" else found.notes)["seed"] = (
                    f"The same seed and actions gave different results at {where}. Draw all "
                    "randomness from a generator that the seed sets, and let reset clear "
                    "everything that step changes."
                )
            elif where:
                seeding = (
                    "Call super().reset(seed=seed), draw all randomness from self.np_random"
                    if batch.agents is None
                    else "Draw all randomness from a generator that reset makes from its seed"
                )
                found.problems["seed"] = (
                    f"The same seed and actions gave different results at {where}. {seeding}, "
                    "and let reset clear everything that step changes."
                )
            _examine_arrays(batch, found, device)
        _note_what_was_played(batch, first, found.notes)
        _note_agents_and_masks(batch, first, found.notes)
    except EnvError as error:
        found.problems["fault"] = str(error)
    for kind, message in batch._faults.items():
        is_harmless = kind in _HARMLESS_UNTIL_WARNED and kind not in batch._warned
        (found.notes if is_harmless else found.problems)[kind] = message
    if statistics:
        names = ", ".join(dict.fromkeys(each["wrapper"] for each in statistics["wrappers"]))
        found.notes["statistics"] = (
            f"Wrappers keep running statistics: {names}. A run saves them, but you can do "
            "without, since keelrl normalizes by itself."
        )
    return first


def _held_still(batch: Env) -> AbstractContextManager[None]:
    """Wrappers that went on measuring would make every play differ from the last."""
    return frozen_statistics(batch, pooled_statistics(read_statistics(batch)))


def _examine_arrays(batch: Env, found: Findings, device: Any) -> None:
    if device is None and getattr(batch, "_device", None) is not None:
        found.notes["tensors"] = "The observations are tensors, which keelrl copies to NumPy."
    if batch.agents or not any(batch._visit(_overwrites_observations, [None] * batch.num_envs)):
        return
    message = "The environment overwrites an observation that it has already returned."
    if getattr(batch, "_mode", None) == AutoresetMode.SAME_STEP:
        found.problems["reuse"] = (
            f"{message} In same-step mode, info['final_obs'] then shows the next episode. keelrl "
            "copies it in time, but Gymnasium does not. Return a copy from reset and step."
        )
    else:
        found.notes["reuse"] = (
            f"{message} keelrl copies it in time, but a wrapper that keeps observations, such as "
            "FrameStackObservation, does not. Return a copy from reset and step."
        )


def _overwrites_observations(env: Any, _: None) -> bool:
    """This runs where the environment is, since any batch would hide it by copying."""
    with suppress(Exception):  # it may take actions only in the form that its batch gives them
        env = without_adapters(env)
        actions = copy.deepcopy(env.action_space)
        actions.seed(SEED)
        env.reset(seed=SEED)
        obs = env.step(actions.sample())[0]
        kept = copied(obs)
        env.reset()
        return not are_equal(obs, kept)
    return False


def _examine_two_copies(source: EnvSource, alone: Play, found: Findings) -> None:
    """The first of two must play as it did alone."""
    steps, before = min(len(alone.digests) - 1, _STEPS_OF_TWO_COPIES), _global_generators()
    try:
        with source.open(2) as pair, _held_still(pair):
            where = alone.departure_of(play(pair, steps, {}, rows=slice(1)))
    except Exception as error:
        found.notes["copies"] = (
            f"Two copies cannot run in one process ({type(error).__name__}: {error}). Train with "
            "num_envs=1, or with as many workers as environments."
        )
        return
    if where and _global_generators() != before:
        found.notes["copies"] = (
            "The environment draws from a global random generator, so its results depend on the "
            "number of copies and workers. Draw from self.np_random."
        )
    elif where:
        found.problems["copies"] = (
            f"A second copy changed the first one's results at {where}, so they share state. Keep "
            "it in attributes that __init__ creates, and not in the class or in a global variable."
        )


def _global_generators() -> bytes:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()  # noqa: NPY002
    return pickle.dumps(states)


def _note_what_was_played(batch: Env, played: Play, notes: dict[str, str]) -> None:
    steps, lengths = len(played.digests) - 1, set(played.lengths)
    if not lengths:
        limit = "one" if batch.agents else "gymnasium.wrappers.TimeLimit"
        notes["endless"] = (
            f"No episode ended in {steps:,} steps, so endings were not checked. Raise the steps. "
            f"If there is no time limit, add {limit}: scores need episodes."
        )
    all_terminated = played.terminations == len(played.lengths) >= _FEW_EPISODES
    if all_terminated and len(lengths) == 1 and lengths != {1}:
        notes["time limit"] = (
            f"Every episode terminated after exactly {played.lengths[0]:,} steps. If that is a "
            "time limit, return it as truncated, so that the future still counts."
        )
    if played.rewards == {0}:
        notes["reward"] = "Every reward was 0. An agent learns only once it finds another."
    if not played.has_obs_changed:
        notes["obs"] = "The observation never changed, so a policy has nothing to act on."
    for name, spec in tree.named_leaves(leaf_specs(batch.action_spec), "action"):
        if isinstance(spec, Box) and not np.isfinite([spec.low, spec.high]).all():
            notes[name] = f"The space of {name} has no bounds, which SAC and TD3 need."


def _note_agents_and_masks(batch: Env, played: Play, notes: dict[str, str]) -> None:
    if idle := [name for name in batch.agents or () if name not in played.actors]:
        notes["idle"] = (
            f"These agents never had to act, so they would not learn: {', '.join(idle)}."
        )
    for name, (obs_spec, action_spec) in agent_specs(batch).items():
        parts = leaf_specs(obs_spec)
        if isinstance(parts, dict) and MASK in parts and mask_frames(obs_spec, action_spec) is None:
            whose = "" if name is None else f" of agent {name!r}"
            width = sum(discrete_sizes(action_spec))
            notes["unfit mask"] = (
                f"obs[{MASK!r}]{whose} does not fit the actions, so it is not obeyed. A mask has "
                f"an entry for each value of each discrete action: {width} here."
            )
