"""Compiles or loads the kernels before training starts, so that its rates and times are true."""

from keelrl.records import Step
from keelrl.replay import ReplayBuffer
from keelrl.returns import gae
from keelrl.specs import Discrete


def warm_up(buffer: ReplayBuffer | None) -> None:
    """Call each kernel once, on toys."""
    gae([0], [0], [0], [False], [False])
    if buffer is not None:
        toy = ReplayBuffer(2, Discrete(1), Discrete(1), sampler=buffer.sampler, seed=0)
        step = Step(obs=[0], final_obs=[0], reward=[0], terminated=[False], truncated=[False])  # type: ignore[arg-type]
        toy.add([0], [0], step)
        toy.update_priorities(toy.sample(1).id, [0])
