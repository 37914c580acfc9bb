"""Replay's compiled loops. `_twins` has the same functions in NumPy, with the same results.

`rows` is `[env * ring + position, byte]`, and an index into it is a slot. `heads` counts the rows
that each environment has ever written. No loop checks bounds: slots come from these loops or from
`locate`, every move wraps around its ring, and offsets come from the `Layout`.

Reads are spread over hundreds of megabytes, so time goes on waiting for memory. Each loop asks
for all that a batch will need before it uses any.

A loop that returns an int gives a status, 0 for success, so that it can be bound.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.np.random.generator_core import next_double

from keelrl._random.compiled import address_of, bit_generator
from keelrl.kernels import BoundCall, Compiled, CompileError, Function, fall_back
from keelrl.records import Array
from keelrl.replay import _twins
from keelrl.replay._intrinsics import (
    address,
    byte_at,
    copy,
    copy_field,
    differ,
    float_at,
    power,
    prefetch,
    prefetch_span,
    scratch,
)
from keelrl.replay._layout import (
    EMPTY,
    EPSILON,
    FAULT,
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

_CHUNK = 128  # samples, whose rows stay in the nearest caches while their fields are copied
_WINDOWS = 3 * _CHUNK


class _Generator(NamedTuple):
    address: int
    rng: np.random.Generator


def generator_handle(rng: np.random.Generator) -> _Generator:
    return _Generator(address_of(rng), rng)


class _Drawing:
    """A loop whose second argument is a generator: its address, or for the twin itself."""

    def __init__(self, loop: Function, twin: Function) -> None:
        self._loop, self._twin = Compiled(loop), twin

    @classmethod
    def with_twin(cls, twin: Function) -> Callable[[Function], "_Drawing"]:
        return partial(cls, twin=twin)

    def __call__(self, first: Array, generator: _Generator, *rest: Any) -> Any:
        try:
            return self._loop(first, generator.address, *rest)
        except CompileError as error:
            fall_back(error)
        return self._twin(first, generator.rng, *rest)

    def bind(self, first: Array, generator: _Generator, *rest: Any, **options: Any) -> BoundCall:
        return self._loop.bind(first, generator.address, *rest, **options)


@Compiled
def stage(staged: Array, fields: Array) -> int:
    """Each field is an offset in a staged step, a size, and the address of `[step, byte]` values.

    It has no twin: called from Python, NumPy's assignment does this.
    """
    for field in range(len(fields)):
        offset, size, source = fields[field, 0], fields[field, 1], fields[field, 2]
        for step in range(len(staged)):
            copy_field(
                address(staged) + step * staged.shape[1] + offset, source + step * size, size
            )
    return 0


@Compiled.with_twin(_twins.write)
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
    """Append `[time * env, byte]` steps, unless one has a fault: then `counters` say which.

    `rings` names the ring of each step. If it is empty, the rings take turns.

    Each slot that begins or ceases to be a transition goes in `changed`, with `new_weight[0]` or 0
    in `weights`; the rest of `changed` is -1.
    """
    for field in range(len(floats)):
        offset, item, exponent = floats[field, 0], floats[field, 2], floats[field, 3]
        for step in range(len(staged)):
            for end in range(offset + item, offset + floats[field, 1] + 1, item):
                top = np.int64(staged[step, end - 1]) << 8 | staged[step, end - 2]
                if top & exponent == exponent:
                    counters[FAULT], counters[FAULT + 1], counters[FAULT + 2] = (
                        NOT_FINITE,
                        step,
                        field,
                    )
                    return NOT_FINITE
    for leaf in range(len(frames) if stack > 1 else 0):
        size, now, then = frames[leaf, 1], frames[leaf, 2], frames[leaf, 3]
        for step in range(len(staged)):
            source = address(staged) + step * staged.shape[1]
            if differ(source + now + size, source + then, (stack - 1) * size):
                counters[FAULT], counters[FAULT + 1], counters[FAULT + 2] = NOT_SLIDING, step, leaf
                return NOT_SLIDING

    ring, width, noted = len(rows) // len(heads), rows.shape[1], 0
    for step in range(len(staged)):
        env = rings[step] if len(rings) else step % len(heads)
        source = address(staged) + step * staged.shape[1]
        first, fresh = env * ring, not is_open[env]
        for frame in range(0 if fresh else stack):
            row = address(rows) + (first + (heads[env] - stack + frame) % ring) * width
            for leaf in range(len(frames)):
                offset, size, now = frames[leaf, 0], frames[leaf, 1], frames[leaf, 2]
                fresh |= differ(row + offset, source + now + frame * size, size)
        # An episode's first stack takes a row for each frame; then comes the next observation's.
        for frame in range(0 if fresh else stack, stack + 1):
            oldest = first + (heads[env] + stack - 1) % ring  # its stack is about to lose a frame
            if rows[oldest, STATUS] != EMPTY:
                rows[oldest, STATUS] = EMPTY
                changed[noted], weights[noted] = oldest, 0
                noted += 1
                counters[TRANSITIONS] -= 1
            row = address(rows) + (first + heads[env] % ring) * width
            for leaf in range(len(frames)):
                size, now, then = frames[leaf, 1], frames[leaf, 2], frames[leaf, 3]
                start = now + frame * size if frame < stack else then + (stack - 1) * size
                copy(row + frames[leaf, 0], source + start, size)
            heads[env] += 1
        slot = first + (heads[env] - 2) % ring
        copy(address(rows) + slot * width + REWARD, source + REWARD, step_bytes - REWARD)
        rows[slot, STATUS] = TERMINAL if staged[step, TERMINATED] else STEP
        is_open[env] = not (staged[step, TERMINATED] | staged[step, TRUNCATED])
        changed[noted], weights[noted] = slot, new_weight[0]
        noted += 1
        counters[TRANSITIONS] += 1
    for index in range(noted, len(changed)):
        changed[index] = -1
    return VALID


@njit(inline="always")
def _starts_run(base: int, width: int, ring: int, slot: int, length: int) -> bool:
    whole: bool = byte_at(base + slot * width + STATUS) != EMPTY
    if length > 1:
        first = slot - slot % ring
        for _ in range(1, length):
            slot = slot + 1 if slot + 1 < first + ring else first
            whole &= byte_at(base + slot * width + STATUS) != EMPTY
    return whole


@Compiled.with_twin(_twins.usable)
def usable(rows: Array, ring: int, slots: Array, length: int) -> Array:
    """Those of `slots` that `length` consecutive transitions start from."""
    kept, count = np.empty_like(slots), 0
    for slot in slots:
        kept[count] = slot
        count += _starts_run(address(rows), rows.shape[1], ring, slot, length)
    return kept[:count]


@_Drawing.with_twin(_twins.draw)
def draw(
    rows: Array, generator: int, heads: Array, counters: Array, length: int, slots: Array
) -> int:
    """Fill `slots` with usable ones, by rejection from the part of the rings that any has filled.

    Returns how many are missing. Only sequences can be so rare that it gives up.
    """
    ring, width, count, most = len(rows) // len(heads), rows.shape[1], len(slots), 0
    for env in range(len(heads)):
        most = max(most, heads[env])
    filled, bits = min(most, ring), bit_generator(generator)
    cells, has_gaps = filled * len(heads), filled < ring and len(heads) > 1
    found, attempt, tries = 0, 0, count + count // 32 + 2
    while (
        found < count and counters[TRANSITIONS] and (length == 1 or attempt < ROUNDS_OF_REJECTION)
    ):
        while tries and found < count:
            candidates = range(found, min(found + tries, count))
            for index in candidates:
                cell = min(int(next_double(bits) * cells), cells - 1)
                slot = slots[index] = cell // filled * ring + cell % filled if has_gaps else cell
                prefetch_span(address(rows) + slot * width, 2 * width)
                tries -= 1
            for index in candidates:
                slot = slots[found] = slots[index]
                found += _starts_run(address(rows), rows.shape[1], ring, slot, length)
        for _ in range(tries):  # the twin draws a whole round at once
            next_double(bits)
        attempt += 1
        tries = (count - found + 2) << min(attempt, ROUNDS_OF_REJECTION)
    return count - found


@Compiled.with_twin(_twins.read)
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
    """`block` takes the fields, `numbers` reward, discount and 1, and `counts` id and steps."""
    ring, width, count = len(rows) // len(heads), rows.shape[1], len(slots)
    base, output = address(rows), address(block)
    windows = scratch(np.int64, _WINDOWS)  # each sample's ring's first slot, start and end
    last_env = newest = lap = -1
    for chunk in range(0, count, _CHUNK):
        samples = range(chunk, min(chunk + _CHUNK, count))
        for sample in samples:
            prefetch_span(base + slots[np.uint64(sample)] * width, (n_step + 1) * width)

        for sample in samples:
            index = np.uint64(sample)  # which spares each use a test for being negative
            env = slots[index] // ring if len(heads) > 1 else 0
            first, start = env * ring, slots[index] - env * ring
            total, discount, steps, end, status = 0.0, 1.0, 0, start, STEP
            while steps < n_step and status == STEP:
                row = base + (first + end) * width
                if byte_at(row + STATUS) == EMPTY:
                    break
                status = byte_at(row + STATUS)
                total += discount * float_at(row + REWARD)
                discount *= gamma
                steps += 1
                end = end + 1 if end + 1 < ring else 0
            terminated[index] = status == TERMINAL
            numbers[0, index], numbers[1, index] = total, 0.0 if status == TERMINAL else discount
            numbers[2, index] = 1
            if env != last_env:  # a division costs as much as all the rest
                last_env, newest = env, (heads[env] - 1) % ring
                lap = heads[env] - 1 - newest
            counts[0, index] = (lap + start - ring * (start > newest)) * len(heads) + env
            counts[1, index] = steps
            at = 3 * (sample - chunk)
            windows[at], windows[at + 1], windows[at + 2] = first, start, end

        for field in range(len(reads)):
            size, frames, late = reads[field, 1], reads[field, 2], reads[field, 3]
            source, place = base + reads[field, 0], output + count * reads[field, 4]
            for frame in range(frames):
                target = place + (chunk * frames + frame) * size
                for at in range(0, 3 * len(samples), 3):
                    position = windows[at + 1 + late] + frame + 1 - frames
                    slot = windows[at] + (position if position >= 0 else position + ring)
                    copy_field(target, source + slot * width, size)
                    target += frames * size
    return 0


@Compiled.with_twin(_twins.gather)
def gather(rows: Array, ring: int, slots: Array, offset: int, is_next: bool, values: Array) -> int:
    """Fill `values`, `[slot, frame, byte]`, from `offset` in the rows that end at each slot.

    With `is_next`, they end one row later.
    """
    width, frames, size = rows.shape[1], values.shape[1], values.shape[2]
    source, target = address(rows) + offset, address(values)
    for chunk in range(0, len(slots), _CHUNK):
        some = slots[chunk : chunk + _CHUNK]
        for slot in some:
            prefetch_span(source + (slot + is_next) * width, size)
        for given in some:
            first = given - given % ring if ring < len(rows) and (is_next or frames > 1) else 0
            slot = first if is_next and given + 1 == first + ring else given + is_next
            position = slot - first
            for age in range(frames - 1, -1, -1):
                copy_field(target, source + (slot - age + ring * (age > position)) * width, size)
                target += size
    return 0


@Compiled.with_twin(_twins.later_slots)
def later_slots(ends: Array, heads: Array, slots: Array, fractions: Array, found: Array) -> int:
    """For each transition, one of the later observations of its episode, or -1.

    `ends` has the position of each episode's last one, or -1 if that is the ring's newest.
    A fraction from 0 to 1 runs from the next to the last, and a negative one asks for none.
    """
    ring = len(ends) // len(heads)
    for slot in slots:
        prefetch(address(ends) + slot * ends.itemsize)
    for index in range(len(slots)):
        env, position = divmod(slots[index], ring)
        end = ends[slots[index]] if ends[slots[index]] >= 0 else (heads[env] - 1) % ring
        left = end - position + ring * (end < position)
        position += min(int(fractions[index] * left) + 1, left)
        found[index] = (env - (position >= ring)) * ring + position if fractions[index] >= 0 else -1
    return 0


@Compiled.with_twin(_twins.locate)
def locate(rows: Array, heads: Array, stack: int, ids: Array, slots: Array) -> int:
    """Fill `slots`, with -1 if overwritten. Returns the place, from 1, of an id never issued."""
    ring = len(rows) // len(heads)
    for index in range(len(ids)):
        row, env = divmod(ids[index], len(heads))
        slots[index] = env * ring + row % ring
        if row < 0 or row >= heads[env]:
            return index + 1
        if row < heads[env] - ring + stack - 1:
            slots[index] = -1
        elif rows[slots[index], STATUS] == EMPTY:
            return index + 1
    return 0


@_Drawing.with_twin(_twins.draw_mass)
def draw_mass(nodes: Array, generator: int, mass: Array) -> int:
    """Points from 0 to the tree's total. It fails if that is 0."""
    if not nodes[0]:
        return 1
    bits = bit_generator(generator)
    for index in range(len(mass)):
        mass[index] = next_double(bits) * nodes[0]
    return 0


@Compiled.with_twin(_twins.descend)
def descend(nodes: Array, levels: Array, mass: Array, found: Array) -> int:
    """The leaf that each `mass` falls in, walking the whole batch down one level at a time."""
    base, starts = address(nodes), scratch(np.float64, 8)
    starts[0] = 0.0
    for index in range(len(mass)):
        found[index] = 0
    for depth in range(len(levels)):
        level, below = levels[depth], levels[depth + 1] if depth + 1 < len(levels) else 0
        for index in range(len(mass)):
            group, child, total, target = level + 8 * found[index], 0, 0.0, mass[index]
            for sibling in range(1, 8):  # counted and not searched: no branch to mispredict
                total += nodes[np.uint64(group + sibling - 1)]
                starts[sibling] = total
                child += total <= target
            while nodes[np.uint64(group + child)] == 0 and child:  # rounding went past the end
                child -= 1
            mass[index] = target - starts[child]
            found[index] = 8 * found[index] + child
            if below:
                prefetch(base + 8 * (below + 8 * found[index]))
    return 0


@Compiled.with_twin(_twins.importance_weights)
def importance_weights(leaves: Array, slots: Array, beta: Array, weights: Array) -> int:
    """Importance weights for having drawn `slots` in proportion to `leaves`, the largest 1."""
    least, exponent = np.inf, beta[0]
    for index in range(len(slots)):
        least = min(least, leaves[np.uint64(slots[index])])
    priorities = scratch(
        np.float64, _CHUNK
    )  # gathered first, or the powers would not be vectorized
    for chunk in range(0, len(slots), _CHUNK):
        size = min(_CHUNK, len(slots) - chunk)
        for index in range(size):
            priorities[index] = leaves[np.uint64(slots[chunk + index])]
        for index in range(size):
            weights[np.uint64(chunk + index)] = power(least / priorities[index], exponent)
    return 0


@Compiled
def count_non_finite(errors: Array) -> int:
    """It has no twin: called from Python, NumPy does this."""
    count = 0
    for index in range(len(errors)):
        count += not np.isfinite(errors[index])
    return count


@Compiled.with_twin(_twins.prioritize)
def prioritize(errors: Array, slots: Array, alpha: float, largest: Array, weights: Array) -> int:
    """The tree's weights for finite `errors`. Those of slots from 0 up may raise `largest[0]`."""
    for index in range(len(errors)):
        weights[index] = min(power(abs(np.float64(errors[index])) + EPSILON, alpha), LARGEST_WEIGHT)
    for index in range(len(errors)):
        if weights[index] > largest[0] and slots[index] >= 0:
            largest[0] = weights[index]
    return 0


@Compiled.with_twin(_twins.assign)
def assign(nodes: Array, levels: Array, leaves: Array, values: Array) -> int:
    """Set leaves, skipping negative ones. Sums are redone from the children, so cannot drift."""
    for index in range(len(leaves)):
        if leaves[index] >= 0:
            nodes[levels[-1] + leaves[index]] = values[index]
    for depth in range(len(levels) - 1, -1, -1):
        parents, shift = levels[depth - 1] if depth else 0, 3 * (len(levels) - depth)
        groups = (
            (levels[depth + 1] if depth + 1 < len(levels) else len(nodes)) - levels[depth]
        ) // 8
        if groups < len(leaves):  # near the root, all the nodes are fewer than the batch
            for parent in range(groups):
                nodes[parents + parent] = _sum_of_eight(nodes, levels[depth] + 8 * parent)
        else:
            for leaf in leaves:
                if leaf >= 0:
                    parent = leaf >> shift
                    nodes[parents + parent] = _sum_of_eight(nodes, levels[depth] + 8 * parent)
    return 0


@njit(inline="always")
def _sum_of_eight(nodes: Array, group: int) -> float:
    total = 0.0
    for sibling in range(8):
        total += nodes[np.uint64(group + sibling)]
    return total
