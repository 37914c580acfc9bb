"""Small buffers, filled by hand."""

import numpy as np

from keelrl import Step, tree
from keelrl.replay import ReplayBuffer
from keelrl.specs import Box, Discrete

INDEX = Box(0, 1e6, (1,))


def step_to(final_obs, reward=1.0, terminated=False, truncated=False):
    return Step(
        obs=None,
        final_obs=final_obs,
        reward=[reward],
        terminated=[terminated],
        truncated=[truncated],
    )


def counting(steps, *, capacity=64, ending=None, into=None, **options):
    """A buffer with one episode that observes `steps` and is paid 1 for each."""
    options = {"gamma": 0.5, "seed": 0} | options
    buffer = ReplayBuffer(capacity, INDEX, Discrete(2), **options) if into is None else into
    for index in steps:
        flags = {ending: True} if ending and index == steps[-1] else {}
        buffer.add([[index]], [0], step_to([[index + 1]], **flags))
    return buffer


def uncaptured(buffer):
    """A buffer on a device that runs eagerly, which spares a test the time of compiling."""
    for call in buffer._calls.captured.values():
        call._mode = "never"
    return buffer


def by_obs(batch, values):
    """One of `values` for each distinct observation in the batch, in ascending order."""
    _, rows = np.unique(batch.obs[:, 0], return_index=True)
    return values[rows]


def remembered(context, row):
    """The observations that a recurrent network has seen since its last start, up to a row's."""
    sequence, place = divmod(row, context.positions.shape[1])
    steps = tree.take(context.window, (sequence, slice(context.positions[sequence, place] + 1)))
    if "burn_in" in context:
        before = tree.take(context.burn_in, sequence)
        steps = tree.map_leaves(lambda *parts: np.concatenate(parts), before, steps)
    return tree.take(steps["obs"], slice(np.flatnonzero(steps["starts"]).max(initial=0), None))


def ids_of(buffer):
    batch = buffer.sample(2000)
    return by_obs(batch, batch.id)
