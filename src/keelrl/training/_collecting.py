"""Where a run's rollouts come from: environments on this machine, or actors on a cluster."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from keelrl._storage import State
from keelrl._support import capability
from keelrl.algorithms import OffPolicyConfig
from keelrl.collector import LIVES, AgentCollector, Collector
from keelrl.distributed import ActorPool, RayAgentCollector, RayCollector, connected
from keelrl.envs import NOT_IN_WORKERS, Env, EnvSource, on_host, read_statistics, restore_statistics
from keelrl.nn import Learners
from keelrl.specs import Spec
from keelrl.training._plan import Plan
from keelrl.training._simulators import needs_host, suited_to

_ROLLOUTS_AHEAD = 2  # of an off-policy learner: one under way, and one to absorb a slow spell


@dataclass(slots=True)
class RemoteEnv:
    """Stands for the environments in Ray's actors, which only their collector can step."""

    obs_spec: Spec
    action_spec: Spec
    num_envs: int
    agents: tuple[str, ...] | None = None
    device = None
    _collector: ActorPool | None = field(default=None, repr=False)
    _mask: str | None = field(default=None, repr=False)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, as `Env.call` does."""
        return self._actors().call(name, *args, **kwargs)

    def _offered_mask(self) -> str | None:
        return self._mask

    def _actors(self) -> ActorPool:
        if self._collector is None:
            raise RuntimeError("Ray's actors are not running. Use call while the trainer is open.")
        return self._collector


@dataclass(frozen=True, slots=True)
class Environments:
    """
    Attributes:
        frames_stacked: By keelrl. It is 1 if the observations come as stacks.
        collector_for: From a policy to a `RolloutSource`, or for several agents from a `Lineup` to
            a `MoveSource`.
        shared: The batch itself, if evaluations cannot have one of their own.
    """

    env: Env | RemoteEnv
    collector_for: Callable[[Any], Any]
    frames_stacked: int = 1
    shared: Env | None = None

    @property
    def obs_spec(self) -> Spec:
        return self.env.obs_spec

    @property
    def action_spec(self) -> Spec:
        return self.env.action_spec

    @property
    def num_envs(self) -> int:
        return self.env.num_envs

    def read_statistics(self) -> State | None:
        """Those that the environments' own wrappers keep, if any do."""
        env = self.env
        return read_statistics(env) if isinstance(env, Env) else env._actors().read_statistics()

    def restore_statistics(self, state: State | None) -> None:
        if isinstance(self.env, Env):
            restore_statistics(self.env, state)
        else:
            self.env._actors().restore_statistics(state)


@contextmanager
def environments(
    plan: Plan,
    source: EnvSource,
    chosen: Mapping[str, Any] | None,
    checkpoint: State | None,
    learners: Learners,
) -> Iterator[tuple[Plan, Environments]]:
    """Also gives the plan as they settle it. `chosen` are the user's settings for a new run."""
    run = plan.run
    stacking: dict[str, Any] = {"frame_stack": plan.config.frame_stack, "unless_stacked": True}
    if checkpoint:  # which has settled whether they come as stacks
        stacking = {"frame_stack": checkpoint.get("frames_stacked", 1)}
    env_options: dict[str, Any] = {
        "workers": run.workers,
        "backend": run.backend,
        "info_keys": tuple(dict.fromkeys((*run.info_keys, *[LIVES] * run.episodic_life))),
        "worker_timeout": run.worker_timeout,
        "restart_workers": run.restart_workers,
    }
    if run.ray is None:
        if run.actors:
            warnings.warn("actors does nothing without ray. Set ray too.", RuntimeWarning, 2)
        env_options |= stacking
        num_envs = learners.share(run.num_envs)
        # A stored run tells a simulator's factory what the user once did, or what it chose itself.
        told = {"num_envs", "device"} if chosen is None and source.takes_num_envs else chosen or ()
        required = num_envs if "num_envs" in told and not plan.is_offline else None
        device = run.device if "device" in told or run.backend == "torch" else None
        with source.open(required, default_num_envs=num_envs, device=device, **env_options) as env:
            if chosen is not None:
                plan = suited_to(env, plan, source.task, chosen, learners)
            yield plan, _here(plan, source, env, learners)
        return
    if (least := max(run.actors, 1) * max(run.workers, 1)) > run.num_envs:
        raise ValueError(
            f"These actors and workers need {least} environments, but num_envs is {run.num_envs}. "
            "Raise num_envs, or use fewer."
        )
    if not run.workers and (run.worker_timeout or run.restart_workers):
        raise ValueError("worker_timeout and restart_workers need workers, in Ray's actors too.")
    packed = source.pack(run.backend)
    with source.open(1, backend=run.backend, **stacking) as env:  # faults show before Ray starts
        if env.device is not None:
            raise ValueError(NOT_IN_WORKERS)
        env_options["frame_stack"] = _frames_stacked(env)
        remote = RemoteEnv(env.obs_spec, env.action_spec, run.num_envs, env.agents)
        collector_options = _collector_options(plan, env)
        if plan.config.masked is None:
            env.reset(seed=run.seed)
            remote._mask = env._offered_mask()
    with ExitStack() as stack:

        def on_the_cluster(policy: Any) -> ActorPool:
            assert run.ray is not None
            collector = (RayCollector if remote.agents is None else RayAgentCollector)(
                stack.enter_context(connected(run.ray)),
                packed,
                policy,
                num_envs=run.num_envs,
                actors=run.actors,
                ahead=_ROLLOUTS_AHEAD if isinstance(plan.config, OffPolicyConfig) else 0,
                seed=run.seed,
                env_options=env_options,
                collector_options=collector_options,
            )
            remote._collector = collector
            stack.callback(setattr, remote, "_collector", None)
            return stack.enter_context(closing(collector))

        yield plan, Environments(remote, on_the_cluster, env_options["frame_stack"])


def _here(plan: Plan, source: EnvSource, env: Env, learners: Learners) -> Environments:
    frames, shared = _frames_stacked(env), None
    if env.device is not None and (source.is_live or env._simulator.is_only_instance):
        shared = env._inner if frames > 1 else env
    elif plan.run.eval_every and not (plan.is_offline or plan.run.eval_env) and source.is_live:
        raise ValueError(
            "eval_every needs environments of its own, but a live one was given. "
            "Give an id or a factory, or another as eval_env."
        )
    env = on_host(env) if needs_host(plan, env) else env
    kind, seed = (
        Collector if env.agents is None else AgentCollector,
        learners.own_seed(plan.run.seed),
    )
    collector_for = partial(kind, env, seed=seed, **_collector_options(plan, env))
    return Environments(env, collector_for, frames, shared)


def _collector_options(plan: Plan, env: Env) -> dict[str, Any]:
    run, config = plan.run, plan.config
    options = {
        "clip_reward": run.clip_reward,
        "capture": config.capture,
        "info_keys": run.info_keys,
    }
    if env.agents is None:
        for_several = {
            "central_critic, which mappo has,": capability(config, "central_critic"),
            "agent_groups": run.agent_groups,
            "opponent_pool": run.opponent_pool,
            "eval_opponent": run.eval_opponent,
        }
        for name in filter(for_several.__getitem__, for_several):
            raise ValueError(
                f"{name} is for several agents, but the environment has one. "
                "Give a PettingZoo environment, or train without that, as with plain ppo."
            )
        return options | {"rollout_steps": config.rollout_steps, "episodic_life": run.episodic_life}
    if capability(config, "critic_keys"):
        raise ValueError("critic_keys is for a single agent. For several, use central_critic.")
    if run.episodic_life:
        raise ValueError("episodic_life is for a single agent, since info has one count of lives.")
    if len(env.agents) < 2 and (run.opponent_pool or run.eval_opponent):
        raise ValueError("opponent_pool and eval_opponent need a game of two agents or more.")
    return options | {"replace_outliers": config.replace_outliers}


def _frames_stacked(env: Env) -> int:
    frames: int = getattr(env, "frames", 1) if env._inner else 1
    return frames
