"""Settles whether a run obeys an action mask, and says so when one goes unused."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from keelrl._support import capability
from keelrl.collector import Masks
from keelrl.datasets import Dataset, DatasetError
from keelrl.nn import missing_mask
from keelrl.replay import all_transitions
from keelrl.specs import MASK, Spec, discrete_sizes, leaf_specs, mask_frames
from keelrl.training._plan import Plan


def with_masked_settled(
    plan: Plan, obs_spec: Spec, action_spec: Spec, dataset: Dataset | None
) -> Plan:
    """The plan, with `masked` false if a dataset shows that the masks were never obeyed."""
    asked, parts = capability(plan.config, "masked"), leaf_specs(obs_spec)
    fits = mask_frames(obs_spec, action_spec) is not None
    if asked is None and not fits and isinstance(parts, dict) and MASK in parts:
        _warn(f"The action mask is not used. {missing_mask(obs_spec, action_spec)}")
    if asked is False or not fits or dataset is None or not (count := _illegal_actions(dataset)):
        return plan
    problem = f"{count:,} of the actions in {dataset.info.path} are illegal by their own masks."
    if asked:
        raise DatasetError(f"{problem} Record it again with legal actions, or set masked=False.")
    _warn(f"{problem} So the masks are not used. Set masked=False if that is as it should be.")
    return replace(plan, config=replace(plan.config, masked=False))


def warn_of_an_unused_mask(plan: Plan, env: Any) -> None:
    """After a reset of `env`. A user who has set `masked` either way needs no telling."""
    if (
        capability(plan.config, "masked") is None
        and discrete_sizes(env.action_spec)
        and (where := env._offered_mask())
    ):
        _warn(
            f"The environment offers an action mask in {where}, which is not being used. To take "
            "only legal actions, set masked=True (--masked). masked=False silences this warning."
        )


def _illegal_actions(dataset: Dataset) -> int:
    masks = Masks(dataset.obs_spec, dataset.action_spec)
    return sum(
        int(np.count_nonzero(~masks.allow(batch.obs, batch.action)))
        for batch in all_transitions(dataset._buffer)
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
