"""What the learners of one run agree on: that it is one run, and who has which environments."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from keelrl import kernels
from keelrl.distributed import joined_learners
from keelrl.nn import ALONE, Learners, to_array
from keelrl.training._plan import Plan


@contextmanager
def learners_of(folder: Path | None, settings: dict[str, Any]) -> Iterator[Learners]:
    """Processes that were given different runs each train their own."""
    with joined_learners() as learners:
        ours = {"out": folder and str(folder.absolute()), **settings}
        ours.pop("device", None)  # which may name each one's GPU
        # They decide what is captured, and a recording takes part in every sum over the learners.
        machine = {"torch": str(torch.__version__), "kernels": kernels.backend()}
        runs, machines = zip(*learners.gather((ours, machine)), strict=True)
        if not (difference := _difference(runs)) and (difference := _difference(machines)):
            raise ValueError(f"The learners differ: {difference}. Install them all alike.")
        if difference and folder and sum(run["out"] == ours["out"] for run in runs) > 1:
            raise ValueError(
                f"The learners were given one folder, but {difference}. Give them all the same "
                "settings: each derives its own seeds from the run's."
            )
        if difference:
            warnings.warn(
                f"The processes were given different runs ({difference}), so each trains its own.",
                RuntimeWarning,
                stacklevel=2,
            )
        yield ALONE if difference else learners


def with_even_shares(plan: Plan, learners: Learners, *, is_chosen: bool) -> Plan:
    """A default `num_envs` is rounded up, so that each learner has equally many."""
    run, count = plan.run, learners.count
    if count == 1 or plan.is_offline:
        return plan
    if run.ray:
        raise ValueError("Several learners each step their own environments. Leave ray out.")
    if is_chosen and run.num_envs % count:
        raise ValueError(
            f"num_envs is {run.num_envs}, which counts over all learners, so {count} cannot have "
            f"equally many. Use a number of learners that divides it, or for a new run a multiple "
            f"of {count}."
        )
    return replace(plan, run=replace(run, num_envs=learners.share(run.num_envs) * count))


def warn_if_apart(policy: torch.nn.Module, learners: Learners) -> None:
    if learners.count == 1:
        return
    digest = hashlib.sha256()
    for weight in policy.parameters():
        digest.update(to_array(weight).tobytes())
    if len(set(learners.gather(digest.digest()))) > 1 and not learners.rank:
        warnings.warn(
            "The learners' weights differ, and only the first one's are the run's policy. Change "
            "weights only through optimizers that build makes, or alike in all learners.",
            RuntimeWarning,
            stacklevel=2,
        )


def _difference(tables: tuple[dict[str, Any], ...]) -> str | None:
    for rank, table in enumerate(tables):
        for name, first in tables[0].items():
            if table.get(name) != first:
                return f"{name} is {first} in process 0 and {table.get(name)} in process {rank}"
    return None
