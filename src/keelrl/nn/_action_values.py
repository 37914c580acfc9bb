"""The critics of IQL, which judge any kind of action that an `ActorCritic` takes."""

import copy

import torch
from torch import Tensor, nn

from keelrl.nn._actions import ChoiceHead
from keelrl.nn._actor_critic import ActorCritic
from keelrl.nn._encoders import OneHot, as_pair
from keelrl.nn._mlp import MLP
from keelrl.nn._torch import seeded
from keelrl.specs import MultiDiscrete
from keelrl.tree import Tree


class ActionValues(nn.Module):
    """Two MLPs over a copy of the policy's encoder, with the policy's normalizers.

    A Discrete action picks one of their outputs, as in DQN. Any other is an input, one-hot where
    it is made of choices.
    """

    def __init__(self, policy: ActorCritic, seed: int) -> None:
        super().__init__()
        head, inputs = policy.head, next(policy.critic.parameters()).shape[1]
        self._normalized = policy._normalized
        self._picks_output = isinstance(head, ChoiceHead) and not head.shape
        self.encoder = copy.deepcopy(policy.encoder)
        self.action_encoder = (
            OneHot(MultiDiscrete(head.sizes)) if isinstance(head, ChoiceHead) else nn.Identity()
        )
        inputs, outputs = (inputs, head.width) if self._picks_output else (inputs + head.width, 1)
        layers = policy._options["hidden"], policy._options["activation"]
        with seeded(seed):
            self.pair = nn.ModuleList(MLP(inputs, *layers, outputs, 0.1) for _ in range(2))
        self.eval()

    def forward(self, obs: Tree, raw_action: Tensor) -> Tensor:
        """Both critics' values, `[2, batch]`."""
        features = as_pair(self.encoder(self._normalized(obs)))[1]
        if self._picks_output:
            values = [critic(features).gather(1, raw_action.unsqueeze(1)) for critic in self.pair]
        else:
            inputs = torch.cat([features, self.action_encoder(raw_action)], 1)
            values = [critic(inputs) for critic in self.pair]
        return torch.stack(values).squeeze(2)
