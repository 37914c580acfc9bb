"""The NumPy twins of `_loops`, which describes the arguments."""

from collections.abc import Iterator

import numpy as np

from keelrl.records import Array
from keelrl.replay._layout import (
    EMPTY,
    EPSILON,
    FAULT,
    HEADER,
    LARGEST_WEIGHT,
    NOT_FINITE,
    NOT_SLIDING,
    REWARD,
    ROUNDS_OF_REJECTION,
    STATUS,
    STEP,
    TERMINAL,
    TERMINATED,
    TRANSITIONS,
    TRUNCATED,
    VALID,
)


def generator_handle(rng: np.random.Generator) -> np.random.Generator:
    return rng


def _first_fault(staged: Array, floats: Array, frames: Array, stack: int) -> tuple[int, int, int]:
    for field, (offset, size, item, _) in enumerate(floats.tolist()):
        finite = np.isfinite(staged[:, offset : offset + size].view(f"f{item}"))
        if not finite.all():
            return NOT_FINITE, int(finite.all(1).argmin()), field
    for leaf, (_, size, now, then) in enumerate(frames.tolist() if stack > 1 else ()):
        kept = (stack - 1) * size
        same = staged[:, now + size : now + size + kept] == staged[:, then : then + kept]
        if not same.all():
            return NOT_SLIDING, int(same.all(1).argmin()), leaf
    return VALID, 0, 0


def _rounds(staged: Array, rings: Array, count: int) -> Iterator[tuple[Array, Array]]:
    """Rings and their steps: each ring's first step, then each ring's second, and so on."""
    if not len(rings):
        everyone = np.arange(count)
        for steps in staged.reshape(-1, count, staged.shape[1]):
            yield everyone, steps
        return
    order, counts = np.argsort(rings, kind="stable"), np.bincount(rings)
    firsts = counts.cumsum() - counts
    for turn in range(counts.max()):
        active = np.flatnonzero(counts > turn)
        yield active, staged[order[firsts[active] + turn]]


def write(
    rows: Array,
    heads: Array,
    is_open: Array,
    counters: Array,
    staged: Array,
    rings: Array,
    frames: Array,
    stack: int,
    step_bytes: int,
    floats: Array,
    changed: Array,
    weights: Array,
    new_weight: Array,
) -> int:
    if (fault := _first_fault(staged, floats, frames, stack))[0] != VALID:
        counters[FAULT:] = fault
        return fault[0]
    ring, leaves = len(rows) // len(heads), frames.tolist()
    noted = []
    for active, steps in _rounds(staged, rings, len(heads)):
        first, head, continues = active * ring, heads[active], is_open[active]
        everyone = np.arange(len(active))
        last_stack = first[:, None] + (head[:, None] + np.arange(-stack, 0)) % ring
        for offset, size, now, _ in leaves:
            stored = rows[last_stack, offset : offset + size].reshape(len(active), -1)
            continues &= (stored == steps[:, now : now + stack * size]).all(1)

        for frame in range(stack if continues.all() else 0, stack + 1):
            envs = everyone[~continues] if frame < stack else everyone
            oldest = first[envs] + (head[envs] + stack - 1) % ring
            noted.append(oldest[rows[oldest, STATUS] != EMPTY])
            rows[oldest, STATUS] = EMPTY
            slots = first[envs] + head[envs] % ring
            for offset, size, now, then in leaves:
                source = now + frame * size if frame < stack else then + (stack - 1) * size
                rows[slots, offset : offset + size] = steps[envs, source : source + size]
            head[envs] += 1
        heads[active] = head
        slots = first + (head - 2) % ring
        rows[slots, REWARD:step_bytes] = steps[:, REWARD:step_bytes]
        rows[slots, STATUS] = np.where(steps[:, TERMINATED], TERMINAL, STEP)
        is_open[active] = (steps[:, TERMINATED] | steps[:, TRUNCATED]) == 0
        noted.append(slots)
    count = sum(map(len, noted))
    changed[:count] = np.concatenate(noted)
    changed[count:] = -1
    weights[:count] = new_weight * (rows[changed[:count], STATUS] != EMPTY)
    counters[TRANSITIONS] += 2 * len(staged) - count
    return VALID


def draw(
    rows: Array, rng: np.random.Generator, heads: Array, counters: Array, length: int, slots: Array
) -> int:
    ring, count = len(rows) // len(heads), len(slots)
    filled = min(int(heads.max()), ring)
    cells = filled * len(heads)
    found, attempt, tries = 0, 0, count + count // 32 + 2
    while (
        found < count and counters[TRANSITIONS] and (length == 1 or attempt < ROUNDS_OF_REJECTION)
    ):
        drawn = np.minimum((rng.random(tries) * cells).astype(np.int64), cells - 1)
        kept = usable(rows, ring, drawn // filled * ring + drawn % filled, length)[: count - found]
        slots[found : found + len(kept)] = kept
        found, attempt = found + len(kept), attempt + 1
        tries = (count - found + 2) << min(attempt, ROUNDS_OF_REJECTION)
    return count - found


def usable(rows: Array, ring: int, slots: Array, length: int) -> Array:
    for ahead in range(length):
        position = slots % ring
        slots = slots[rows[slots - position + (position + ahead) % ring, STATUS] != EMPTY]
        if not len(slots):
            break
    return slots


def read(
    rows: Array,
    heads: Array,
    slots: Array,
    reads: Array,
    n_step: int,
    gamma: float,
    block: Array,
    numbers: Array,
    counts: Array,
    terminated: Array,
) -> int:
    ring, count = len(rows) // len(heads), len(slots)
    env, start = np.divmod(slots, ring)
    first = env * ring
    total, discount, steps = np.zeros(count), np.ones(count), np.zeros(count, np.int64)
    going = np.ones(count, np.bool_)
    terminated[:] = False
    for ahead in range(n_step):
        header = np.ascontiguousarray(rows[first + (start + ahead) % ring, :HEADER])
        going &= header[:, STATUS] != EMPTY
        total += np.where(going, discount * header[:, REWARD:].view(np.float32)[:, 0], 0)
        discount[going] *= gamma
        steps += going
        terminated |= going & (header[:, STATUS] == TERMINAL)
        going &= header[:, STATUS] == STEP
    numbers[0], numbers[1], numbers[2] = total, np.where(terminated, 0, discount), 1
    newest = heads[env] - 1
    counts[0], counts[1] = (newest - (newest - start) % ring) * len(heads) + env, steps

    for offset, size, frames, late, place in reads.tolist():
        positions = (start + late * steps)[:, None] + np.arange(1 - frames, 1)
        values = rows[first[:, None] + positions % ring, offset : offset + size]
        block[count * place :][: values.size] = values.ravel()
    return 0


def gather(rows: Array, ring: int, slots: Array, offset: int, is_next: bool, values: Array) -> int:
    _, frames, size = values.shape
    position = slots[:, None] % ring
    stacks = slots[:, None] - position + (position + is_next + np.arange(1 - frames, 1)) % ring
    values[:] = rows[stacks, offset : offset + size]
    return 0


def later_slots(ends: Array, heads: Array, slots: Array, fractions: Array, found: Array) -> int:
    ring, end = len(ends) // len(heads), ends[slots]
    env, position = np.divmod(slots, ring)
    left = (np.where(end >= 0, end, heads[env] - 1) - position) % ring
    position += np.minimum((fractions * left).astype(np.int64) + 1, left)
    found[:] = np.where(fractions >= 0, env * ring + position % ring, -1)
    return 0


def locate(rows: Array, heads: Array, stack: int, ids: Array, slots: Array) -> int:
    ring = len(rows) // len(heads)
    row, env = np.divmod(ids, len(heads))
    slots[:] = env * ring + row % ring
    overwritten = row < heads[env] - ring + stack - 1
    unknown = (row < 0) | (row >= heads[env]) | (~overwritten & (rows[slots, STATUS] == EMPTY))
    slots[overwritten] = -1
    return int(unknown.argmax()) + 1 if unknown.any() else 0


def draw_mass(nodes: Array, rng: np.random.Generator, mass: Array) -> int:
    if not nodes[0]:
        return 1
    mass[:] = rng.random(len(mass)) * nodes[0]
    return 0


def descend(nodes: Array, levels: Array, mass: Array, found: Array) -> int:
    groups, everyone = nodes.reshape(-1, 8), np.arange(len(mass))
    found[:], starts = 0, np.zeros((8, len(mass)))
    for level in levels // 8:
        weights = groups.take(level + found, axis=0).T
        np.cumsum(weights[:-1], axis=0, out=starts[1:])
        child = (((weights > 0) & (starts <= mass)) * np.arange(8)[:, None]).max(0)
        mass -= starts[child, everyone]
        found[:] = 8 * found + child
    return 0


def importance_weights(leaves: Array, slots: Array, beta: Array, weights: Array) -> int:
    priorities = leaves.take(slots)
    weights[:] = (priorities.min() / priorities) ** float(beta[0])
    return 0


def prioritize(errors: Array, slots: Array, alpha: float, largest: Array, weights: Array) -> int:
    weights[:] = np.minimum((np.abs(errors, dtype=np.float64) + EPSILON) ** alpha, LARGEST_WEIGHT)
    largest[0] = weights[slots >= 0].max(initial=largest[0])
    return 0


def assign(nodes: Array, levels: Array, leaves: Array, values: Array) -> int:
    groups, index = nodes.reshape(-1, 8), leaves[leaves >= 0]
    nodes[levels[-1] + index] = values[leaves >= 0]
    for depth in reversed(range(len(levels))):
        index = index // 8
        # cumsum adds from left to right, like the loop; sum would pair them up and round otherwise.
        totals = groups.take(levels[depth] // 8 + index, axis=0).cumsum(1)[:, -1]
        nodes[(levels[depth - 1] if depth else 0) + index] = totals
    return 0
