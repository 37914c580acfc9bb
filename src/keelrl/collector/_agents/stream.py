"""The slots of one group of agents: their actions, and their open transitions."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keelrl import tree
from keelrl._arrays import namespace
from keelrl.collector._acting import ActionSampler, raw_action_like
from keelrl.collector._guard import OutlierGuard
from keelrl.collector._held_noise import HeldNoise
from keelrl.collector._masks import Masks
from keelrl.envs import Env
from keelrl.nn import Policy
from keelrl.records import Array, Step
from keelrl.specs import nearest_to_zero
from keelrl.tree import Tree

# A flat `Rollout`'s fields, with each row's "slot", and a "serial" that counts that slot's moves.
Moves: TypeAlias = dict[str, Tree]


class Slots:
    """Slots are numbered environment by environment.

    Args:
        columns: The place of each of `agents` among all the game's.
    """

    guard: OutlierGuard | None = None

    def __init__(self, agents: Sequence[str], columns: Any, policy: Policy, num_envs: int) -> None:
        self._agents, self._columns, self._policy = agents, columns, policy
        self._slots = num_envs * len(agents)
        self.noise = HeldNoise.of(policy, self._slots)

    def who(self, slot: int) -> str:
        env, place = divmod(slot, len(self._agents))
        return f"{self._agents[place]} in environment {env}"

    def _by_agent(self, action: Tree) -> dict[str, Tree]:
        return {
            agent: tree.take(action, slice(place, None, len(self._agents)))
            for place, agent in enumerate(self._agents)
        }

    def _own_step(self, step: Step) -> Step:
        """A step of the games, with a row for each slot."""
        outcome, is_over = step.final_obs, (step.terminated | step.truncated)[:, None]
        terminated = self._flat(outcome["terminated"])
        return Step(
            obs=self._obs_in(step.obs),
            reward=self._flat(outcome["reward"]),
            terminated=terminated,
            truncated=self._flat(outcome["truncated"] | is_over) & ~terminated,
            final_obs=self._obs_in(outcome),
        )

    def _flat(self, by_agent: Any) -> Any:
        return by_agent[:, self._columns].ravel()

    def _obs_in(self, joint: Tree) -> Tree:
        return tree.map_leaves(by_slot, *(joint["observations"][name] for name in self._agents))


class GroupStream(Slots):
    """On the host, where agents may act and end at different times.

    Args:
        policies: The one that learns, and perhaps a past one.
    """

    def __init__(
        self,
        agents: Sequence[str],
        columns: list[int],
        policies: Sequence[Policy],
        env: Env,
        *,
        clip_reward: bool,
        replace_outliers: bool,
        capture: str,
    ) -> None:
        super().__init__(agents, columns, policy := policies[0], env.num_envs)
        self._clip_reward, slots = clip_reward, self._slots
        self._players = [(each, ActionSampler(capture)) for each in policies]
        self._masks = Masks.of(policy)
        if replace_outliers:
            self.guard = OutlierGuard(policy.obs_spec, slots, screens_reward=not clip_reward)

        self._obs = nearest_to_zero(policy.obs_spec, slots)
        self._state = Policy.initial_state(policy, slots)
        self._is_open, self._serial = np.zeros(slots, np.bool_), np.zeros(slots, np.int64)
        self._has_ended, self._has_warned = np.zeros(slots, np.bool_), False
        raw_action = raw_action_like(policy, tree.take(self._obs, slice(1)))
        self._open: Moves = {
            "obs": tree.copy(self._obs),
            "action": nearest_to_zero(policy.action_spec, slots),
            "raw_action": np.zeros((slots, *raw_action.shape[1:]), raw_action.dtype),
            "reward": np.zeros(slots, np.float32),
            "context": {"state": self._state.copy()} if self._state.size else {},
        }
        if (spec := policy._traits.critic_obs_spec) is not None:
            self._open["context"]["critic_obs"] = spec.zeros(slots)

    def start(self, joint: Tree) -> None:
        """Take up new games, and drop the open transitions."""
        self._obs = self._obs_in(joint)
        self._forget(slice(None))

    def act(self, joint: Tree, learns: Array, uniform: bool, rng: np.random.Generator) -> Tree:
        """The actions by agent. Where `learns`, `[env, agent]`, is false, the past policy acts."""
        acts, is_current = self._flat(joint["acts"]), self._flat(learns)
        rows = np.flatnonzero(acts & is_current)
        self._open_transitions(rows, joint)
        if uniform:
            self._act_at_random(np.flatnonzero(acts), rng)
        else:
            for player, chosen in zip(self._players, (is_current, ~is_current), strict=False):
                self._explore(*player, np.flatnonzero(acts & chosen), rng)
        return self._by_agent(self._open["action"])

    def observe(self, step: Step, is_lost: Array | None) -> Moves:
        """The transitions that a step of the games closes. `is_lost` marks those that restarted."""
        outcome, count = step.final_obs, len(self._agents)
        is_over = np.repeat(step.terminated | step.truncated, count)
        own = self._own_step(step)
        if is_lost is not None:
            self._forget(np.repeat(is_lost, count))
        self._screen(own)
        self._obs = own.obs
        self._open["reward"] += own.reward

        ended = own.terminated | own.truncated
        self._warn_of_late_pay(own.reward)
        self._has_ended = (self._has_ended | ended) & ~(is_over | self._flat(outcome["acts"]))
        rows = np.flatnonzero(self._is_open & (ended | self._flat(outcome["acts"])))
        moves: Moves = tree.take(self._open, rows) | {
            "terminated": own.terminated[rows],
            "truncated": own.truncated[rows],
            "next_obs": tree.take(own.final_obs, rows),
            "next_context": self._context(outcome, rows),
            "slot": rows,
            "serial": self._serial[rows],
        }
        if self._clip_reward:
            np.sign(moves["reward"], out=moves["reward"])
        self._serial[rows] += 1
        self._is_open[rows], self._state[ended] = False, 0
        return moves

    def state_dict(self) -> dict[str, Any]:
        guard = self.guard.state_dict() if self.guard else {}
        return {"arrays": tree.leaves(tree.copy(self._arrays())), "guard": guard}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "arrays" not in state:  # the run was on a device
            return
        for array, saved in zip(tree.leaves(self._arrays()), state["arrays"], strict=True):
            array[...] = saved
        if self.guard:
            self.guard.load_state_dict(state["guard"])

    def _arrays(self) -> Tree:
        return self._obs, self._state, self._is_open, self._serial, self._open

    def _open_transitions(self, rows: Array, joint: Tree) -> None:
        tree.put(self._open["obs"], rows, tree.take(self._obs, rows))
        tree.put(self._open["context"], rows, self._context(joint, rows))
        self._open["reward"][rows], self._is_open[rows] = 0, True

    def _context(self, joint: Tree, rows: Array) -> dict[str, Tree]:
        context = {"state": self._state[rows]} if self._state.size else {}
        if "critic_obs" in self._open["context"]:
            context["critic_obs"] = tree.take(critic_view(joint), rows // len(self._agents))
        return context

    def _act_at_random(self, rows: Array, rng: np.random.Generator) -> None:
        if not len(rows):
            return
        if self._masks:
            action = self._masks.random_actions(tree.take(self._obs, rows), rng)
        else:
            action = self._policy.action_spec.sample(len(rows), rng=rng)
        tree.put(self._open["action"], rows, action)
        self._open["raw_action"][rows] = 0

    def _explore(
        self, policy: Policy, sampler: ActionSampler, rows: Array, rng: np.random.Generator
    ) -> None:
        if not (count := len(rows)):
            return
        # Each size of batch is recorded anew, so only a few are used.
        padded = np.resize(rows, min(1 << (count - 1).bit_length(), self._slots))
        noise = self.noise.matrices[padded] if self.noise else None
        obs = tree.take(self._obs, padded)
        drawn = sampler.explore(policy, obs, self._state[padded], noise, rng)
        outputs = self._open["action"], self._open["raw_action"], self._state
        tree.put(outputs, rows, tree.take(drawn, slice(count)))

    def _screen(self, step: Step) -> None:
        if not self.guard:
            return
        if not self.guard.has_started:  # from real observations, which those who wait may lack
            if not len(rows := np.flatnonzero(self._is_open)):
                return
            rows = np.resize(rows, self._slots)
            self.guard.start(tree.take(self._obs, rows), tree.take(step.final_obs, rows))
        self.guard.screen(step)

    def _warn_of_late_pay(self, reward: Array) -> None:
        if not self._has_warned and len(slots := np.flatnonzero(self._has_ended & (reward != 0))):
            self._has_warned = True
            warnings.warn(
                f"{self._agents[slots[0] % len(self._agents)]} was paid after its episode had "
                "ended. That counts in its return, but it cannot learn from it. Keep the agent in "
                "the game until it has been paid, even if its actions do nothing.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _forget(self, slots: Any) -> None:
        """The gap in `serial` tells that the next move does not follow the last."""
        self._is_open[slots], self._state[slots] = False, 0
        self._has_ended[slots] = False
        self._serial[slots] += 1


def critic_view(joint: Tree) -> Tree:
    """What a central critic sees, of a joint observation or of its specs."""
    return joint.get("state", joint["observations"])


def by_slot(*by_agent: Any) -> Any:
    stacked = namespace(by_agent[0]).stack(by_agent, 1)
    return stacked.reshape(len(stacked) * len(by_agent), *stacked.shape[2:])


def joined(parts: Sequence[Moves]) -> Moves:
    moves: Moves = tree.map_leaves(lambda *leaves: namespace(leaves[0]).concatenate(leaves), *parts)
    return moves
