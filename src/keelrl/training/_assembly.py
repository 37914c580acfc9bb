"""Opens a run's environments, and builds the learner and the runner on them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from keelrl._random import derive_seed
from keelrl._storage import State
from keelrl._support import capability
from keelrl.algorithms import OffPolicyConfig
from keelrl.envs import Env, EnvSource, Replays, replays_by_default
from keelrl.nn import (
    Learners,
    Network,
    OwnGenerators,
    require_numpy_bridge,
    resolve_device,
    suitable_threads,
    using_threads,
)
from keelrl.replay import Hindsight
from keelrl.specs import Spec
from keelrl.training._agents.learner import AgentsLearner
from keelrl.training._collecting import Environments, environments
from keelrl.training._env_settings import Sources
from keelrl.training._footprint import require_room, require_room_for_envs
from keelrl.training._goals import hindsight_for
from keelrl.training._learners import Learner, OfflineLearner, OnlineLearner
from keelrl.training._masking import warn_of_an_unused_mask
from keelrl.training._metrics import require_trackers
from keelrl.training._plan import Plan
from keelrl.training._presets import MANY_ENVS
from keelrl.training._runner import Runner
from keelrl.training._together import with_even_shares
from keelrl.training._warm_start import start_from


@contextmanager
def assembled(
    plan: Plan,
    sources: Sources,
    network: Network | None,
    chosen: Mapping[str, Any] | None,
    learners: Learners,
    checkpoint: State | None = None,
) -> Iterator[Runner]:
    """A runner with its environments open, and torch's threads set for it.

    `chosen` are the settings that the user gave to a new run, and None for a stored one.
    """
    source = sources.training
    is_fixed = "num_envs" in chosen if chosen is not None else not source.is_live
    plan = with_even_shares(plan, learners, is_chosen=is_fixed)
    run = plan.run
    require_numpy_bridge()
    device = resolve_device(run.device)
    require_trackers(run)
    source = source.adapted(masked=bool(capability(plan.config, "masked")))
    is_central, replays = capability(plan.config, "central_critic"), _replays(plan)
    for_training = source.adapted(state=is_central, replayable=replays)
    require_room_for_envs(plan, source, device)
    # Only code of the user's draws from torch's generators while it trains.
    may_draw = network is not None or not plan.algorithm.is_built_in
    seed = derive_seed(learners.own_seed(run.seed), "torch")
    generators = OwnGenerators(seed, device, is_exclusive=may_draw)
    with ExitStack() as stack:
        with generators.applied():
            plan, envs = stack.enter_context(
                environments(plan, for_training, chosen, checkpoint, learners)
            )
        if plan.run.device != run.device:  # the simulator's, which has a generator of its own
            generators = OwnGenerators(seed, resolve_device(plan.run.device), is_exclusive=may_draw)
        with generators.applied(), learners.active():
            stack.enter_context(using_threads(run.threads or _threads_for(envs)))
            if callable(replays):
                replays = replays(envs.obs_spec, envs.action_spec)
            if run.exact_resume is None:
                plan = replace(plan, run=replace(plan.run, exact_resume=replays))
            learner = _learner(plan, source, envs, network, stack, resumes=bool(checkpoint))
            starts = None if checkpoint else run.init_from
            carried_over = start_from(Path(starts), learner, network) if starts else []
            sources = replace(sources, training=source)
            runner = Runner(learner, envs, sources, generators, carried_over)
        del checkpoint  # this frame lasts as long as the run
        yield runner


def _threads_for(envs: Environments) -> int:
    has_many = envs.env.device is not None and envs.num_envs >= MANY_ENVS
    return torch.get_num_threads() if has_many else suitable_threads(envs.obs_spec)


def _replays(plan: Plan) -> Replays:
    """`exact_resume`, or what tells it from the environment's specs."""
    if plan.run.exact_resume is not None:
        return plan.run.exact_resume
    if capability(plan.config, "recurrent") or capability(plan.config, "hindsight"):
        return True
    return partial(replays_by_default, is_masked=capability(plan.config, "masked") is not False)


def _learner(
    plan: Plan,
    source: EnvSource,
    envs: Environments,
    network: Network | None,
    stack: ExitStack,
    *,
    resumes: bool,
) -> Learner:
    def learner_for(plan: Plan, own: Environments) -> Learner:
        """Of the only agent, or of one group of them."""
        is_shared = own is not envs and isinstance(network, torch.nn.Module)
        encoder = copy.deepcopy(network) if is_shared else network
        require_room(plan, own, encoder, resolve_device(plan.run.device))
        if plan.is_offline:
            return OfflineLearner(plan, own, encoder)
        hindsight = stack.enter_context(_hindsight(plan, source, envs, own.obs_spec))
        return OnlineLearner(plan, own, encoder, resumes=resumes, hindsight=hindsight)

    has_agents = envs.env.agents is not None
    learner = AgentsLearner(plan, envs, learner_for) if has_agents else learner_for(plan, envs)
    if not plan.is_offline:
        warn_of_an_unused_mask(plan, envs.env)
    return learner


def _hindsight(
    plan: Plan, source: EnvSource, envs: Environments, obs_spec: Spec
) -> AbstractContextManager[Hindsight | None]:
    config, run = plan.config, plan.run
    if not isinstance(config, OffPolicyConfig) or not capability(config, "hindsight"):
        return nullcontext()
    return hindsight_for(
        str(config.hindsight),
        config.hindsight_share,
        source,
        obs_spec,
        local_env=envs.env if isinstance(envs.env, Env) and not run.workers else None,
        clip_reward=run.clip_reward,
    )
