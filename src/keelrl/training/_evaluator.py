"""A run's evaluations: where they are played, and what the run remembers of them."""

from typing import Any

from keelrl._storage import State
from keelrl.datasets import normalized
from keelrl.envs import EnvSource
from keelrl.nn import AgentPolicies
from keelrl.training._agents.learner import group_means
from keelrl.training._best import Plateau
from keelrl.training._collecting import Environments
from keelrl.training._env_settings import Sources
from keelrl.training._episodes import Episodes
from keelrl.training._evaluation import evaluate
from keelrl.training._learners import Learner
from keelrl.training._players import RANDOM, Player
from keelrl.training._policy_file import load_policy


class Evaluator:
    """It tries its opponent and its own environment at once, so that a wrong one costs no time.

    Attributes:
        latest: The last evaluation's mean return.
    """

    def __init__(self, learner: Learner, envs: Environments, sources: Sources) -> None:
        self._learner, self._sources, self._run = learner, sources, learner.plan.run
        self._policy = learner.algorithm.policy
        self._shared = None if sources.evaluation else envs.shared
        self.latest: float | None = None
        self.plateau = Plateau()
        self._opponent: Any = self._run.eval_opponent
        if self._opponent not in (None, RANDOM):
            self._opponent = load_policy(self._opponent, device=self._policy.device)
            Player(self._policy, sample=False, opponent=self._opponent).take_seats(envs.env)
        if sources.evaluation:
            self._try_out(sources.evaluation)

    def source(self) -> EnvSource:
        """The first call warns if it is not what a dataset's reference scores belong to."""
        return self._sources.evaluation or self._learner.evaluation_source(self._sources.training)

    def play(self) -> dict[str, float]:
        """The scores, as they are logged."""
        run, shared = self._run, self._shared
        options: Any = {"episodes": run.eval_episodes, "opponent": self._opponent}
        result = evaluate(self._policy, shared or self.source(), seed=run.seed, **options)
        if shared:
            shared._settle()  # what it has logged meanwhile is not of training
            self._learner.start_new_episodes()
        scores = {"eval_return": result.mean_return}
        if isinstance(self._policy, AgentPolicies):
            scores |= group_means(self._policy.groups, result.agent_returns, "eval_return")
            scores |= group_means(self._policy.groups, result.win_rates, "win_rate")
        if (score := normalized(result.mean_return, self._learner.reference_scores)) is not None:
            scores["normalized_score"] = score
        return scores

    def note(self, eval_return: float) -> None:
        self.latest = eval_return
        self.plateau.note(eval_return)

    def state_dict(self) -> State:
        return {"eval_return": self.latest, "plateau": self.plateau.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.latest, self.plateau = state.get("eval_return"), Plateau(**state.get("plateau", {}))

    def _try_out(self, source: EnvSource) -> None:
        player = Player(self._policy, sample=False, opponent=self._opponent)
        try:
            with Episodes(episodes=1, seed=0, max_steps=1).environments(
                player, player.adapted(source)
            ):
                pass
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise ValueError(f"The environment for evaluations cannot be used. {error}") from error
