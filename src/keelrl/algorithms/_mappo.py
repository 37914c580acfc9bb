"""Multi-agent PPO (Yu et al. 2022), arXiv:2103.01955."""

from dataclasses import dataclass

from keelrl.algorithms import PPO, PPOConfig, fixed


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(PPOConfig):
    """The settings of `MAPPO`."""

    central_critic: bool = fixed(True)


class MAPPO(PPO):
    """PPO for several agents, each of which acts on its own observation alone.

    The critic, which only training needs, sees that observation and the whole game: `env.state()`
    if the environment has one, and otherwise the observations of all agents.
    """

    Config = MAPPOConfig
