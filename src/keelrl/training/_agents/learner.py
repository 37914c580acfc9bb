"""Trains each group of agents with an algorithm of its own, on moves from the same games."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from keelrl._random import derive_seed
from keelrl._storage import State
from keelrl._support import capability
from keelrl.collector import (
    Lineup,
    Masks,
    Moves,
    MoveSource,
    Packer,
    as_rollout,
    critic_view,
    in_lockstep,
)
from keelrl.nn import Policy, Traits, active_learners, asking_for
from keelrl.specs import Spec, as_spec, leaf_specs, mask_frames
from keelrl.training._agents.algorithms import AgentAlgorithms
from keelrl.training._agents.groups import Groups, folder_name, groups_of
from keelrl.training._agents.pool import OpponentPool
from keelrl.training._collecting import Environments
from keelrl.training._learners import Learner
from keelrl.training._loops import Progress, learn_from_replay
from keelrl.training._plan import Plan
from keelrl.training._players import agent_specs
from keelrl.training._reports import Reports


@dataclass(frozen=True, slots=True)
class _Slots:
    """To a group's learner, each of its agents in each game looks like one environment."""

    obs_spec: Spec
    action_spec: Spec
    num_envs: int
    device: Any
    agents = None


class _Inbox:
    """Where a group's learner would have its collector.

    Attributes:
        earning: Off-policy, the moves since the warm-up, which earn gradient steps.
    """

    def __init__(self, rows: int, slots: _Slots, policy: Policy) -> None:
        self.packer, self.earning = Packer(rows, slots.num_envs), 0
        self.masks = Masks.of(policy) if slots.device is None else None  # or the collector looks

    def state_dict(self) -> State:
        return {"packer": self.packer.state_dict(), "earning": self.earning}

    def load_state_dict(self, state: State) -> None:
        self.packer.load_state_dict(state["packer"])
        self.earning = state["earning"]

    @staticmethod
    def _for_other_envs(state: State) -> State:
        return state | {"packer": Packer(0, 0).state_dict()}


class AgentsLearner(Learner):
    """`make_learner` makes a group's learner, as it would a single agent's."""

    def __init__(
        self, plan: Plan, envs: Environments, make_learner: Callable[[Plan, Environments], Learner]
    ) -> None:
        run, self.env, self._learners = plan.run, envs.env, active_learners.get()
        self._agents: tuple[str, ...] = envs.env.agents or ()
        specs = agent_specs(envs.env)
        self._groups: Groups = groups_of(specs, run.agent_groups, share=run.share_policies)
        is_central = capability(plan.config, "central_critic")
        critic_obs_spec = as_spec(critic_view(leaf_specs(envs.obs_spec))) if is_central else None

        self._members: dict[str, Any] = {}
        with asking_for(Traits(critic_obs_spec=critic_obs_spec)):
            for name, agents in self._groups.items():
                count = envs.num_envs * len(agents)
                slots: Any = _Slots(*specs[agents[0]], count, envs.env.device)
                inbox = partial(_Inbox, plan.config.rollout_steps, slots)
                own_plan = self._plan_of(name, plan, slots)
                self._members[name] = make_learner(own_plan, Environments(slots, inbox))

        members = list(self._members.values())
        self.plan = _settled(
            plan, envs.num_envs * self._learners.count, [member.plan for member in members]
        )
        algorithms = [member.algorithm for member in members]
        self.algorithm = AgentAlgorithms(self._groups, algorithms, self.plan.config)
        self.buffer = members[0].buffer
        self._pool = None
        if not plan.is_offline:
            lineup = Lineup(self.algorithm.policy, with_past=run.opponent_pool > 0)
            self._source: MoveSource = envs.collector_for(lineup)
            if run.opponent_pool:
                every, size = run.opponent_every, run.opponent_pool
                self._pool = OpponentPool(lineup, size=size, every=every, seed=run.seed)

    @property
    def algorithms(self) -> list[Any]:
        return list(self.algorithm)

    def loop(self, steps: int, *, every_rollout: bool) -> Iterator[Progress]:
        if self.plan.is_offline:
            loops = [each.loop(steps, every_rollout=True) for each in self._members.values()]
            for reports in zip(*loops, strict=True):
                by_group = zip(self._groups, reports, strict=True)
                yield self._progress({name: report.metrics for name, report in by_group})
            return
        pause_at = self._pause_at(every_rollout or self.buffer is None)
        pace = Reports(self.algorithms[0], pause_at, self._source.steps, steps)
        results: dict[str, dict[str, Any]] = {}
        while self._source.steps < steps:
            share_done = self._source.steps / steps
            for algorithm in self.algorithm:
                algorithm.set_exploration(share_done)
            if self._pool:
                self._pool.advance(self._source.steps)
            if self.buffer is None:
                yield self._progress(self._on_policy_turn(share_done))
                continue
            for name, latest in self._off_policy_turn(share_done).items():
                results[name] = results.get(name, {}) | latest
            if pace.is_due(self._source.steps):
                self._source._settle()
                updaters = {name: self._members[name].algorithm._updater for name in results}
                metrics = {name: updaters[name].report(own) for name, own in results.items() if own}
                results = {}
                yield self._progress(metrics)

    def start_new_episodes(self) -> None:
        if not self.plan.is_offline:
            self._source._start_new_episodes()  # type: ignore[attr-defined]

    def redistributed(self, states: list[State]) -> State:
        members = [
            member.redistributed([state["members"][place] for state in states])
            for place, member in enumerate(self._members.values())
        ]
        collector = states[0]["collector"] and MoveSource._for_other_envs(states[0]["collector"])
        return states[0] | {"members": members, "collector": collector}

    def progress(self) -> Progress:
        return self._progress({})

    def state_dict(self) -> State:
        return {
            "members": [member.state_dict() for member in self._members.values()],
            "collector": None if self.plan.is_offline else self._source.state_dict(),
            "pool": self._pool and self._pool.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        for member, saved in zip(self._members.values(), state["members"], strict=True):
            member.load_state_dict(saved)
        if not self.plan.is_offline:
            self._source.load_state_dict(state["collector"])
        if self._pool and state["pool"]:
            self._pool.load_state_dict(state["pool"])

    def _on_policy_turn(self, share_done: float) -> dict[str, dict[str, float]]:
        """Collect until a group has a whole rollout, and no further, so that none grows stale."""
        packers = {name: member._collector.packer for name, member in self._members.items()}
        while True:
            own = {name: 0 if p.is_full else p.steps_needed for name, p in packers.items()}
            everyones = self._learners.gather(own)  # since all must learn at the same time
            needed = {name: max(each[name] for each in everyones) for name in packers}
            if steps := min(needed.values()):
                for name, moves in self._take(steps, uniform=False).items():
                    packers[name].add(moves)
                continue
            self._source._settle()
            metrics = {}
            for name in (name for name in packers if not needed[name]):
                rollout = packers[name].rollout()
                if self._learners.count > 1:  # the surplus of one that waited would grow stale
                    packers[name].clear()
                metrics[name] = self._members[name].algorithm.update(rollout, progress=share_done)
            return metrics

    def _off_policy_turn(self, share_done: float) -> dict[str, dict[str, Any]]:
        config, results = self.algorithm.config, {}
        uniform = self._source.steps < config.warmup_steps
        for name, moves in self._take(config.rollout_steps, uniform=uniform).items():
            counts = self._learners.gather(len(moves["reward"]))
            if not any(counts):
                continue
            member = self._members[name]
            algorithm, inbox, buffer = member.algorithm, member._collector, member.buffer
            if "slot" in moves:
                buffer._extend_rings(moves["slot"], as_rollout(moves))
            else:
                buffer.extend(in_lockstep(moves, buffer.num_envs))
            algorithm._updater.update_normalizers(buffer._for_normalizers(moves["obs"]))
            before, inbox.earning = inbox.earning, inbox.earning + sum(counts) * (not uniform)
            rate = config.updates_per_step
            earned = int(inbox.earning * rate) - int(before * rate)
            results[name] = learn_from_replay(algorithm, buffer, earned, share_done)
        return results

    def _take(self, steps: int, *, uniform: bool) -> dict[str, Moves]:
        taken = self._source.take(steps, uniform=uniform, settles=False)
        for name, moves in taken.items():
            if masks := self._members[name]._collector.masks:
                masks.warn_if_empty(moves["obs"], partial(_mover, self._groups[name], moves))
        return taken

    def _progress(self, by_group: dict[str, dict[str, float]]) -> Progress:
        metrics = {f"{g}/{name}": x for g, each in by_group.items() for name, x in each.items()}
        steps, episodes, mean_return = self.algorithms[0].updates, 0, None
        if not self.plan.is_offline:
            source = self._source
            steps, episodes, metrics = source.steps, source.episodes, metrics | source._to_log()
            if source.agent_returns is not None:
                returns = dict(zip(self._agents, source.agent_returns.tolist(), strict=True))
                mean_return = sum(returns.values()) / len(returns)
                metrics |= group_means(self._groups, returns, "mean_return")
        return Progress(
            steps=steps,
            updates=self.algorithm.updates,
            episodes=episodes,
            mean_return=mean_return,
            metrics=metrics,
        )

    def _plan_of(self, group: str, plan: Plan, slots: _Slots) -> Plan:
        """With the group's own seed, its own part of a dataset, and masks only if it has them."""
        run, config = plan.run, plan.config
        place = list(self._groups).index(group)
        seed = derive_seed(run.seed, f"group {place}") % 2**63
        dataset = run.dataset
        if dataset is not None and (own := Path(dataset, folder_name(group))).is_dir():
            dataset = str(own)
        if config.masked and mask_frames(slots.obs_spec, slots.action_spec) is None:
            config = replace(config, masked=False)
        return replace(plan, run=replace(run, seed=seed, dataset=dataset), config=config)


def group_means(groups: Groups, by_agent: dict[str, float], metric: str) -> dict[str, float]:
    known = {
        name: [by_agent[a] for a in agents if a in by_agent] for name, agents in groups.items()
    }
    return {f"{name}/{metric}": sum(each) / len(each) for name, each in known.items() if each}


def _mover(agents: tuple[str, ...], moves: Moves, row: int) -> str:
    env, place = divmod(int(moves["slot"][row]), len(agents))
    return f"{agents[place]} in environment {env}"


def _settled(plan: Plan, num_envs: int, of_groups: list[Plan]) -> Plan:
    """With what the groups' learners have settled."""
    configs = [each.config for each in of_groups]
    if plan.config.masked:  # which a group without masks has had turned off
        configs = [replace(config, masked=True) for config in configs]
    config = configs[0]
    if differing := [
        n for n in vars(config) if any(vars(c)[n] != vars(config)[n] for c in configs)
    ]:
        name = differing[0]
        safest = max((vars(each)[name] or False) for each in configs)
        raise ValueError(f"The groups' datasets call for different {name}. Set it to {safest}.")
    run = plan.run if plan.is_offline else replace(plan.run, num_envs=num_envs)
    return replace(plan, run=run, config=config)
