"""Everything that decides a run: the algorithm, the environment and all settings."""

from collections.abc import Mapping, Set
from dataclasses import MISSING, dataclass
from typing import Any

from keelrl._support import (
    FOR_ENV_ARGUMENTS,
    Setting,
    Settings,
    fixed,
    located,
    setting,
    settings_of,
    unknown_name,
)
from keelrl.algorithms import ALGORITHMS, AlgorithmConfig, BatchConfig, OfflineAlgorithm
from keelrl.envs import BACKENDS
from keelrl.training._algorithm_source import AlgorithmSource

# A config's field cannot have the name of an argument of `train`, a flag, or a key of config.toml.
ABOUT_THE_RUN = (
    "format",
    "algorithm",
    "own_algorithm",
    "env",
    "env_customized",
    "own_network",
    "unset",
)
_RESERVED = {*ABOUT_THE_RUN, "out", "config", "network", "progress", "json", "help"}
# A user's config may have had one of these before the run's did, and then keeps it.
_LATER = {"exact_resume", "agent_groups", "share_policies", "eval_opponent"}
_LATER |= {"opponent_pool", "opponent_every", "action_repeat", "info_keys", "patience"}
_LATER |= {"init_from", "mlflow", "wandb", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs"}


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    steps: int = setting(
        200_000, "transitions over all environments, rounded up to whole rollouts", at_least=1
    )
    seed: int = setting(0, "decides the weights, the actions and the environments", at_least=0)
    init_from: str | None = setting(
        None, "start from a run, a policy file or a Stable-Baselines3 zip"
    )
    dataset: str | None = setting(None, "recorded episodes to learn from: a path or a Minari id")
    max_episode_steps: int | None = setting(
        None, "the time limit of a dataset that does not show it, if not the env's", at_least=1
    )
    env_kwargs: tuple[str, ...] = setting((), "the environment's arguments, as in: size=8 g=9.8")
    wrappers: tuple[str, ...] = setting(
        (), "wrappers, inmost first: file.py:Name, or Gymnasium's, as in: 'TimeLimit(50)'"
    )
    action_repeat: int = setting(
        1, "the environment's steps that each action is held for", at_least=1, at_most=2**16
    )
    num_envs: int = setting(8, "environments stepped together", at_least=1, at_most=2**20)
    workers: int = setting(
        0, "processes that step them; 0 steps them in this one", at_least=0, at_most=1024
    )
    worker_timeout: float | None = setting(None, "seconds a worker may take over a step", above=0)
    restart_workers: bool = setting(False, "replace a worker that dies or takes too long")
    ray: str | None = setting(None, "collect on a Ray cluster: local, auto, host:port or off")
    actors: int = setting(
        0, "Ray actors that share the environments; 0 takes each free CPU", at_least=0
    )
    clip_reward: bool = setting(False, "learn from the sign of each reward")
    episodic_life: bool = setting(False, "learn as if each lost life ended the episode")
    threads: int = setting(
        0, "torch's threads; 0 takes one, or all for images or many envs", at_least=0, at_most=1024
    )
    device: str = setting("cpu", "where the networks run: cpu, cuda, cuda:1, mps; or a simulator's")
    backend: str = setting("auto", "whose version of a classic task to use", choices=BACKENDS)
    checkpoint_every: int = setting(
        0, "steps between checkpoints; 0 saves every 30 seconds", at_least=0
    )
    log_every: int = setting(1000, "steps between lines of metrics.jsonl", at_least=1)
    info_keys: tuple[str, ...] = setting(
        (), "entries of info to log, as the mean of their last value in recent episodes"
    )
    eval_every: int = setting(0, "steps between evaluations; 0 never evaluates", at_least=0)
    eval_episodes: int = setting(10, "episodes in each evaluation", at_least=1)
    eval_env: str | None = setting(None, "another environment to evaluate in")
    eval_env_kwargs: tuple[str, ...] = setting((), "its arguments, or changes to env_kwargs")
    patience: int | None = setting(
        None, "stop after so many evaluations in a row without a new best", at_least=1
    )
    stop_at_return: float | None = setting(None, "stop when the last 100 episodes average this")
    exact_resume: bool | None = setting(
        None,
        "resume Python environments in mid-episode, by replaying it; "
        "by default, with memory, masks, nested actions, goals or several agents",
    )
    agent_groups: tuple[str, ...] = setting(
        (), "agents that share a policy, as in: agent_0,agent_1 chasers=adversary_*"
    )
    share_policies: bool = setting(True, "let any other agents with equal spaces share one too")
    opponent_pool: int = setting(
        0, "past policies to keep, and to meet in half of the games", at_least=0, at_most=1024
    )
    opponent_every: int = setting(20_000, "steps between additions to that pool", at_least=1)
    eval_opponent: str | None = setting(None, "whom evaluations play: random, or a run's folder")
    tensorboard: bool = setting(False, "also write the metrics for TensorBoard")
    mlflow: bool = setting(False, "also send the settings and metrics to MLflow")
    wandb: bool = setting(False, "also send the settings and metrics to Weights & Biases")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray == "off":  # since neither a flag nor TOML can say None
            object.__setattr__(self, "ray", None)


@dataclass(frozen=True, kw_only=True)
class OfflineRunConfig(RunConfig):
    """The environment only serves for evaluation, so nothing about collecting can be set."""

    steps: int = setting(100_000, "gradient steps", at_least=1)
    eval_every: int = setting(
        10_000, "steps between evaluations; 0 evaluates only at the end", at_least=0
    )
    eval_episodes: int = 20
    stop_at_return: float | None = setting(None, "stop when an evaluation averages this")
    num_envs: int = fixed(1)
    info_keys: tuple[str, ...] = fixed(())
    workers: int = fixed(0)
    worker_timeout: float | None = fixed(None)
    restart_workers: bool = fixed(False)
    ray: str | None = fixed(None)
    actors: int = fixed(0)
    episodic_life: bool = fixed(False)
    backend: str = fixed("gymnasium")
    exact_resume: bool | None = fixed(False)
    opponent_pool: int = fixed(0)
    opponent_every: int = fixed(1)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """
    Attributes:
        env: Its name, or None if it was given as an object, which a file cannot hold.
        own_network: Its `file.py:Name`, or True if it was given as an object.
    """

    algorithm: AlgorithmSource
    env: str | None
    own_network: str | bool
    run: RunConfig
    config: AlgorithmConfig

    @property
    def is_offline(self) -> bool:
        return isinstance(self.run, OfflineRunConfig)

    def settings(self) -> dict[str, Any]:
        configs = self.run, self.config
        return {name: getattr(each, name) for each in configs for name in settings_of(type(each))}


def make_plan(
    algorithm: Any, env: str | None, settings: Mapping[str, Any], *, own_network: str | bool
) -> Plan:
    """A plan with these `settings`, and defaults for the rest."""
    source = AlgorithmSource.of(algorithm)
    values, run_type = checked_settings(source, settings), _run_config_type(source)
    for name, declared in declared_settings(source).items():
        if declared.default is MISSING and name not in values:
            flag = name.replace("_", "-")
            raise ValueError(f"{name} has no default. Give it as {name}=, or with --{flag}.")
    names = settings_of(run_type).keys() - settings_of(source.kind.Config).keys()
    run = {name: values.pop(name) for name in names & values.keys()}
    plan = Plan(
        algorithm=source,
        env=env,
        own_network=own_network,
        run=run_type(**run),
        config=source.kind.Config(**values),
    )
    if plan.run.dataset is not None and not isinstance(plan.config, BatchConfig):
        raise ValueError(
            f"{source.name} learns only from its own steps, so it cannot use a dataset. "
            "Choose bc, iql, td3bc or cql, or dqn, sac, td3, tqc or crossq to go on collecting."
        )
    if plan.run.dataset is None and plan.is_offline:
        raise ValueError(
            f"{source.name} learns from a dataset. Give one with --dataset PATH, or as dataset=. "
            "'keelrl data record' makes one."
        )
    if plan.run.dataset is None and plan.run.max_episode_steps is not None:
        raise ValueError(
            "max_episode_steps describes a dataset, and none is given. For another time limit "
            "in an id's environment, use --env-kwargs max_episode_steps=N."
        )
    needs_evaluations = ["patience", *["eval_env", "eval_env_kwargs"] * (not plan.is_offline)]
    for name in () if plan.run.eval_every else needs_evaluations:
        if getattr(plan.run, name):
            raise ValueError(f"{name} does nothing without evaluations. Set eval_every too.")
    return plan


def with_settings(
    plan: Plan, changes: Mapping[str, Any], *, to_default: Set[str] = frozenset()
) -> Plan:
    kept = {name: value for name, value in plan.settings().items() if name not in to_default}
    return make_plan(plan.algorithm, plan.env, kept | dict(changes), own_network=plan.own_network)


def declared_settings(algorithm: AlgorithmSource) -> dict[str, Setting]:
    config = algorithm.kind.Config
    if taken := sorted(settings_of(config).keys() & {*settings_of(RunConfig), *_RESERVED} - _LATER):
        problem = f"{config.__name__}.{taken[0]} has the name of one of the run's own settings."
        raise TypeError(located(config, f"{problem} Rename it, or set the run's in a config file."))
    return settings_of(_run_config_type(algorithm)) | settings_of(config)


def run_settings_in(settings: Mapping[str, Any], algorithm: AlgorithmSource) -> dict[str, Any]:
    """Without those that the algorithm's own config has, even under one of the run's names."""
    theirs = settings_of(algorithm.kind.Config)
    return {name: value for name, value in settings.items() if name not in theirs}


def _run_config_type(algorithm: AlgorithmSource) -> type[RunConfig]:
    return OfflineRunConfig if issubclass(algorithm.kind, OfflineAlgorithm) else RunConfig


def checked_settings(algorithm: AlgorithmSource, settings: Mapping[str, Any]) -> dict[str, Any]:
    declared = declared_settings(algorithm)
    for name in settings:
        if name not in declared:
            refuse_if_anothers(algorithm, name)
            raise ValueError(unknown_name("setting", name, declared, aliases=OTHER_LIBRARIES))
    return {name: declared[name].checked(value) for name, value in settings.items()}


def refuse_if_anothers(algorithm: AlgorithmSource, name: str) -> None:
    declared = declared_settings(algorithm)
    if name in declared or OTHER_LIBRARIES.get(name) in declared:
        return
    if name in ("env_args", "env_config"):
        raise ValueError(f"There is no setting {name}. {FOR_ENV_ARGUMENTS}")
    built_in = [AlgorithmSource(kind) for kind in ALGORITHMS.values()]
    if owners := [other.name for other in built_in if name in declared_settings(other)]:
        problem = f"{name} is a setting of {', '.join(owners)}, not {algorithm.name}."
        advice = "" if algorithm.is_built_in else " To have it, add a field to the class's Config."
        raise ValueError(problem + advice)


# What people who come from Stable-Baselines3 or CleanRL will type.
OTHER_LIBRARIES = {
    "anneal_lr": "anneal",
    "batch_size": "minibatch_size",
    "clip_coef": "clip_range",
    "clip_vloss": "clip_range_vf",
    "desired_kl": "adaptive_kl",
    "ent_coef": "entropy_coef",
    "env_wrapper": "wrappers",
    "eval_freq": "eval_every",
    "exploration_final_eps": "final_epsilon",
    "exploration_initial_eps": "initial_epsilon",
    "frame_skip": "action_repeat",
    "info_keywords": "info_keys",
    "learning_starts": "warmup_steps",
    "lr": "learning_rate",
    "lr_schedule": "learning_rate_schedule",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "net_arch": "hidden",
    "sde_sample_freq": "gsde_steps",
    "total_timesteps": "steps",
    "update_epochs": "epochs",
    "use_sde": "gsde",
    "vf_coef": "value_coef",
}
