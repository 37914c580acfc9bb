"""PettingZoo's turn-based (AEC) interface, in which a step is one agent's move."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keelrl.envs._adapter import AdapterError
from keelrl.envs._pettingzoo.agents import Agent
from keelrl.envs._pettingzoo.joint import JointEnv


class TurnBasedGame(JointEnv):
    is_turn_based = True
    # Called before agents are retired, after which a game may be unable to draw its position.
    before_retiring: Callable[[], None] | None = None

    def _reset_game(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._playing: list[Any] = []
        self._lingering: set[Any] = set()  # ended, but still listed in the game's `agents`
        self._owed: dict[Any, Any] = {}  # for an agent that the game drops with its reward
        if self._next_turn() and not self._acting:
            self._clear()
            self._next_turn()

    def _step_game(self, actions: dict[Any, Any]) -> bool:
        for action in actions.values():
            self.env.step(action)
        return not self._next_turn()

    def _latest_info(self, agent: Agent) -> Any:
        return getattr(self.env, "infos", {}).get(agent.id)

    def _next_turn(self) -> bool:
        """Retire the agents that have ended, until one can move. False if the game is over."""
        game, present = self.env, self._present()
        ended: set[Any] = set()
        mover, retired = None, 0
        while present:
            key = game.agent_selection
            agent = self._agent(key)
            obs, reward, terminated, truncated, info = game.last()
            if not (terminated or truncated):
                mover = agent
                self._lingering.discard(key)
                # One that is back at once moves in a step of its own, to keep its episodes apart.
                if key not in ended:
                    self._require_observation(agent, obs)
                    self._pay(agent, reward)
                    self._act(agent, obs, info)
                break
            if not retired:
                self._note_final_position()
            if key not in ended and key not in self._lingering:
                ended.add(key)
                self._pay(agent, reward)
                self._end(agent, obs, info, terminated, truncated)
            game.step(None)
            retired += 1
            if key in (present := self._present()):
                self._lingering.add(key)
                if self._is_stuck(present, retired):
                    present = []

        for key in self._playing:
            if key not in present and key not in ended:
                self._end_unselected(self._by_id[key])
        self._lingering.intersection_update(present)
        self._playing = [self._agent(key).id for key in present if key not in self._lingering]
        self._owed = dict(getattr(game, "_cumulative_rewards", ()))
        for agent in self._acting:
            self._owed.pop(agent.id, None)
        if mover or not retired:
            self._read_state()
        return mover is not None

    def _note_final_position(self) -> None:
        self._read_state()
        if self.before_retiring:
            self.before_retiring()

    def _is_stuck(self, present: list[Any], retired: int) -> bool:
        """Whether a game that does not remove its dead has had time to show each of them."""
        if retired <= 2 * len(self._agents):
            return False
        game = self.env
        if all(game.terminations.get(key) or game.truncations.get(key) for key in present):
            return True
        raise AdapterError(
            f"agent {game.agent_selection!r} has ended, but step(None) does not pass the turn to "
            "an agent that is still playing. Begin step with self._was_dead_step(action) for an "
            "agent that has ended."
        )

    def _end_unselected(self, agent: Agent) -> None:
        """End an agent that left without a last turn, by what the game still knows of it."""
        key, obs = agent.id, None
        rewards, terminations, truncations, infos = (
            getattr(self.env, name, {})
            for name in ("_cumulative_rewards", "terminations", "truncations", "infos")
        )
        with suppress(LookupError, ValueError):
            obs = self.env.observe(key)
        self._pay(agent, rewards.get(key, self._owed.get(key, 0)))
        self._end(agent, obs, infos.get(key), terminations.get(key), truncations.get(key))

    def _require_observation(self, agent: Agent, obs: Any) -> None:
        if obs is None:
            raise AdapterError(
                f"agent {agent.name!r} must move, but its observation is None. "
                "Return it from observe."
            )
