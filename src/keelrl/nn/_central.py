"""The part of a policy that reads what only its critic sees, such as a game's whole state."""

import torch
from torch import Tensor, nn

from keelrl import tree
from keelrl.nn._encoders import encoded, is_image, make_encoder
from keelrl.nn._normalizer import Normalizer
from keelrl.nn._torch import to_tensor
from keelrl.specs import Box, Spec, leaf_specs, nearest_to_zero
from keelrl.tree import Tree


class CriticView(nn.Module):
    """Features of `critic_obs`, by the default encoder and with normalizers of their own."""

    def __init__(self, spec: Spec, *, normalize: bool) -> None:
        super().__init__()
        self._specs = leaf_specs(spec)
        self.encoder = make_encoder(None, spec)
        self.normalizers = nn.ModuleList(
            Normalizer(leaf.shape, clip_outliers=True)
            if normalize and isinstance(leaf, Box) and not is_image(leaf)
            else nn.Identity()
            for leaf in tree.leaves(self._specs)
        )
        zeros = nearest_to_zero(spec, 1)
        example = tree.map_leaves(lambda leaf: to_tensor(leaf, torch.device("cpu")), zeros)
        with torch.no_grad():
            self.width = self(example).shape[1]

    def forward(self, critic_obs: Tree) -> Tensor:
        parts = zip(
            tree.leaves(self._specs), self.normalizers, tree.leaves(critic_obs), strict=True
        )
        leaves = (f(x.float() if isinstance(spec, Box) else x.long()) for spec, f, x in parts)
        return encoded(self.encoder, tree.from_leaves(self._specs, leaves), self._specs)[1]

    def update_normalizers(self, critic_obs: Tree) -> None:
        for normalizer, leaf in zip(self.normalizers, tree.leaves(critic_obs), strict=True):
            if isinstance(normalizer, Normalizer):
                normalizer.update(leaf)
