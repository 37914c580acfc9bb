"""What a simulator that gives tensors settles in a run's plan."""

from collections.abc import Mapping
from typing import Any

from keelrl._support import capability
from keelrl.envs import Env
from keelrl.nn import Learners
from keelrl.training._plan import Plan, with_settings
from keelrl.training._presets import preset, preset_for_many


def suited_to(
    env: Env, plan: Plan, task: str | None, chosen: Mapping[str, Any], learners: Learners
) -> Plan:
    """For a new run. Only once the simulator is made are its device and its size known."""
    if env.device is None:
        return plan
    changes: dict[str, Any] = {"device": env.device.type if learners.count > 1 else str(env.device)}
    if env._simulator.critic_keys and capability(plan.config, "critic_keys") is None:
        changes["critic_keys"] = env._simulator.critic_keys
    is_plain = env.agents is None and not plan.is_offline
    for_many = preset_for_many(plan.algorithm, env.num_envs * learners.count) if is_plain else {}
    # The task's own preset was tuned for a few environments.
    outdone = preset(plan.algorithm, task).keys() - {"num_envs", *chosen} if for_many else set()
    unchosen = {name: value for name, value in (changes | for_many).items() if name not in chosen}
    return with_settings(plan, unchosen, to_default=outdone)


def needs_host(plan: Plan, env: Env) -> bool:
    """Whether the run uses something that works only on arrays, and so copies each step."""
    run, config = plan.run, plan.config
    in_replay = run.dataset, capability(config, "hindsight"), capability(config, "mmap_dir")
    in_collecting = run.episodic_life, run.opponent_pool, not env._simulator.is_in_lockstep
    return any((*in_replay, *in_collecting))
