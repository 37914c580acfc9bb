"""Specs work, and bring in no torch."""

import sys

from keelrl.specs import Box, Composite, Discrete, MultiDiscrete

spec = Composite(
    camera=Box(0, 255, (8, 8), "uint8"), gear=Discrete(3), levers=MultiDiscrete([2, 5])
)
batch = spec.sample(4)
spec.check(batch, 4)
assert batch["camera"].shape == (4, 8, 8)
assert "torch" not in sys.modules
