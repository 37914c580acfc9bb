"""What a kernel computes for each element: a list of primitive steps over operands in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from llvmlite import ir

from keelrl._capture._kernels._builder import BIT, ELEMENTS, ITEM_SIZES, WORD, Builder, Vector
from keelrl._capture._kernels._math import PRIMITIVES

# How an operand moves from lane to lane: by so many elements, by a stride that is an argument, or
# not at all. A "fixed" one moves along no other axis either.
Access: TypeAlias = int | Literal["strided", "repeated", "fixed"]
POLYNOMIALS = {"exp", "expm1", "log", "log1p", "tanh", "erf"}  # some twenty instructions each
LONGEST_KNOWN_STRIDE = 4  # up to which whole vectors and a shuffle beat going element by element


class Operand(NamedTuple):
    dtype: str
    access: Access


class Step(NamedTuple):
    """`inputs` are earlier steps. A "load" reads operand `source`, moved by the elements in its
    input if it has one. A "scalar" is the argument `source`, and "product" is a matrix product's.
    """

    primitive: str
    dtype: str
    inputs: tuple[int, ...] = ()
    source: int = -1


@dataclass(frozen=True)
class Formula:
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]


class Evaluator:
    """Reads a formula's scalars from the arguments, and works out at once what never changes.

    `addresses` are of each operand's first lane, and `strides` the bytes from lane to lane.
    """

    def __init__(
        self,
        code: Builder,
        formula: Formula,
        lanes: int,
        addresses: Sequence[Any],
        strides: Sequence[Any],
    ) -> None:
        self._code, self._formula, self._lanes, self._strides = code, formula, lanes, strides
        self._scalars = code.arguments(sum(step.primitive == "scalar" for step in formula.steps))
        self._invariant: dict[int, Vector] = {}
        self._same_in_all_lanes: set[int] = set()
        for number, step in enumerate(formula.steps):
            access = formula.operands[step.source].access if step.primitive == "load" else "fixed"
            if step.primitive == "product" or access not in ("repeated", "fixed"):
                continue
            if self._same_in_all_lanes.issuperset(step.inputs):
                self._same_in_all_lanes.add(number)
            is_indexed = step.primitive == "load" and step.inputs
            if access == "fixed" and not is_indexed and self._invariant.keys() >= set(step.inputs):
                self._invariant[number] = self._step(step, self._invariant, addresses, None)

    def evaluate(
        self, addresses: Sequence[Any], mask: Any, product: Vector | None = None
    ) -> dict[int, Vector]:
        values = dict(self._invariant)
        for number, step in enumerate(self._formula.steps):
            if product is not None and step.primitive == "product":
                values[number] = product
            elif number not in values:
                values[number] = self._step(step, values, addresses, mask)
        return values

    def store(
        self, operand: int, address: Any, vector: Vector, mask: Any, index: Vector | None = None
    ) -> None:
        """`index` must be the same in all lanes."""
        if index is not None:
            address = self._moved(operand, address, index)
        access = self._formula.operands[operand].access
        if access == "strided" and vector.lanes > 1:
            address = self._lane_addresses(operand, address).value
        elif isinstance(access, int) and access > 1:
            spread = [lane // access for lane in range(access * vector.lanes)]
            vector = vector.holding(self._code.shuffle(vector.value, vector.value, spread))
            mask = self._spread(mask, access, vector.lanes // access)
        self._code.write(address, vector, mask)

    def _step(
        self, step: Step, values: dict[int, Vector], addresses: Sequence[Any], mask: Any
    ) -> Vector:
        inputs = [values[number] for number in step.inputs]
        if step.primitive == "load":
            return self._load(step, addresses[step.source], mask, *inputs)
        if step.primitive == "scalar":
            return self._scalar(self._scalars[step.source], step.dtype)
        if step.primitive == "cast":
            return inputs[0].to(step.dtype)
        return PRIMITIVES[step.primitive](*inputs)

    def _load(self, step: Step, address: Any, mask: Any, index: Vector | None = None) -> Vector:
        code, operand, lanes = self._code, step.source, self._lanes
        if index is not None and step.inputs[0] not in self._same_in_all_lanes:
            places = self._lane_addresses(operand, address) + index * ITEM_SIZES[step.dtype]
            return code.read(places.value, step.dtype, lanes, mask)
        if index is not None:
            address = self._moved(operand, address, index)
        access = self._formula.operands[operand].access
        if access in ("repeated", "fixed"):
            return code.read_one(address, step.dtype, lanes)
        if access == "strided":
            address = self._lane_addresses(operand, address).value
        elif isinstance(access, int) and access > 1:
            wide = code.read(address, step.dtype, access * lanes, self._spread(mask, access, lanes))
            wanted = list(range(0, access * lanes, access))
            return wide.holding(code.shuffle(wide.value, wide.value, wanted))
        return code.read(address, step.dtype, lanes, mask)

    def _spread(self, mask: Any, stride: int, lanes: int) -> Any:
        """`mask` at every `stride`-th lane of a longer one, which is off in between."""
        kind = ir.VectorType(BIT, lanes)
        places = [lanes if lane % stride else lane // stride for lane in range(stride * lanes)]
        if mask is None:
            return ir.VectorType(BIT, len(places))([int(place < lanes) for place in places])
        return self._code.shuffle(mask, kind(None), places)

    def _moved(self, operand: int, address: Any, index: Vector) -> Any:
        size = ITEM_SIZES[self._formula.operands[operand].dtype]
        return self._code.offset(address, self._code.extract_element(index.value, WORD(0)), size)

    def _lane_addresses(self, operand: int, address: Any) -> Vector:
        code, lanes = self._code, self._lanes
        first, stride = (
            Vector(code, code.splat(word, lanes), "int64")
            for word in (address, self._strides[operand])
        )
        return first + stride * first.holding(ir.VectorType(WORD, lanes)(list(range(lanes))))

    def _scalar(self, word: Any, dtype: str) -> Vector:
        """Its bits are the low ones of the word."""
        bits = 1 if dtype == "bool" else 8 * ITEM_SIZES[dtype]
        value = self._code.bitcast(self._code.trunc(word, ir.IntType(bits)), ELEMENTS[dtype])
        return Vector(self._code, self._code.splat(value, self._lanes), dtype)
