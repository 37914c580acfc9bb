"""Networks that value an action in a state."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keelrl._support import whole_number
from keelrl.nn._actions import CategoricalHead, NestedHead
from keelrl.nn._central import CriticView, set_apart
from keelrl.nn._encoders import OneHot
from keelrl.nn._memory import features_by
from keelrl.nn._mlp import MLP
from keelrl.nn._normalizer import ObsNormalizers
from keelrl.nn._policy import Policy, head_of
from keelrl.nn._targets import normalizers_of
from keelrl.specs import MultiDiscrete
from keelrl.tree import Tree

# With no hidden layer, Q would be linear in the action, and the best action always at a bound.
DEFAULT_CRITIC_HIDDEN = 256, 256


class Critics(nn.Module):
    """Several Q-networks, `Q(obs, raw_action)`, for a policy's observations and actions.

    They share one encoder, which starts as a copy of the policy's, with its memory if it has one.
    They use the policy's normalizers. A Discrete action picks one of each network's outputs, as in
    DQN. Any other action is an input. With `critic_keys`, they see those entries too.

    Args:
        policy: An `ActorCritic`, a `SquashedActor` or a `QPolicy`.
        hidden: The widths of each network's hidden layers. The default is the policy's, or
            `(256, 256)` if the action is an input and the policy has no hidden layer.
        count: The number of networks.
        outputs: The values that each gives for one action, such as quantiles.
        norm: Normalization inside each network: "layer" or "batch_renorm". See `MLP`.
    """

    obs_normalizers: ObsNormalizers
    _nested: NestedHead | None
    _critic_view: CriticView

    def __init__(
        self,
        policy: Policy,
        hidden: Sequence[int] | None = None,
        *,
        count: int = 2,
        outputs: int = 1,
        norm: str | None = None,
    ) -> None:
        super().__init__()
        head = head_of(policy)
        is_discrete = isinstance(head, CategoricalHead)
        self._picks_output = is_discrete and not head.shape
        self._outputs = whole_number("outputs", outputs, at_least=1)
        # Not as a submodule, since the policy saves them and moves them between devices.
        vars(self)["obs_normalizers"] = policy.obs_normalizers
        self._leaf_specs = policy._leaf_specs
        self.encoder = copy.deepcopy(policy.encoder)
        self._one_hot = OneHot(MultiDiscrete(head.sizes)) if is_discrete else None
        # Not as a submodule either, since its weights are the policy's.
        vars(self)["_nested"] = head if isinstance(head, NestedHead) else None

        view, self._critic_keys = policy._critic_view, policy._traits.critic_keys
        inputs = policy.feature_sizes[1] - (view.width if view and policy._has_critic else 0)
        if view and self._critic_keys:  # a central critic's view is the policy's alone
            self._critic_view = view.twin()
            inputs += view.width
        if self._picks_output:
            outputs *= head.width
        else:
            inputs += head.width
        if hidden is None:
            hidden = policy._options["hidden"] or (
                () if self._picks_output else DEFAULT_CRITIC_HIDDEN
            )
        activation = policy._options["activation"]
        self.networks = nn.ModuleList(
            MLP(inputs, hidden, outputs, activation=activation, gain=0.1, norm=norm)
            for _ in range(whole_number("count", count, at_least=1))
        )
        self.to(policy.device).eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Critics":
        """A copy uses the same normalizers, unless the policy is being copied with it."""
        for normalizers in normalizers_of(self):
            memo.setdefault(id(normalizers), normalizers)
        clone = memo[id(self)] = type(self).__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def forward(self, obs: Tree, raw_action: Tensor, *, count: int | None = None) -> Tensor:
        """Each network's values: `[count, batch]`, or `[count, batch, outputs]` for several.

        Args:
            obs: Tensors of raw observations. `batch` may be several axes, such as `[time, env]`.
            raw_action: Actions as the policy draws them. See `Policy.to_raw_action`.
            count: Run only the first so many networks.
        """
        obs = set_apart(obs, self._critic_keys)
        inputs = features_by(self.encoder, self.obs_normalizers(obs), self._leaf_specs)[1]
        if self._critic_keys:
            inputs = torch.cat([inputs, self._critic_view(obs["critic_obs"])], -1)
        leading = inputs.shape[:-1]
        if len(leading) > 1:
            inputs, raw_action = inputs.flatten(0, -2), raw_action.flatten(0, len(leading) - 1)
        if not self._picks_output:
            action = raw_action if self._one_hot is None else self._one_hot(raw_action)
            if self._nested is not None:
                action = self._nested.as_input(raw_action)
            inputs = torch.cat([inputs, action], 1)
        values = [network(inputs) for network in list(self.networks)[:count]]
        if self._picks_output:
            index = raw_action.view(-1, 1, 1).expand(-1, 1, self._outputs)
            values = [v.view(len(v), -1, self._outputs).gather(1, index)[:, 0] for v in values]
        return torch.stack(values).view(len(values), *leading, -1).squeeze(-1)
