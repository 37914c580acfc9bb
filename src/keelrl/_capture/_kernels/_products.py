"""Matrix products of float32, and the dot products and transposes that they need."""

from dataclasses import dataclass
from typing import Any, Literal

from keelrl._capture._kernels._builder import WORD, Builder, Kernel, Vector
from keelrl._capture._kernels._formula import POLYNOMIALS, Evaluator, Formula

_CHEAP_STEPS = 8  # an epilogue of more, or with a polynomial, would not fit beside the sums


@dataclass(frozen=True)
class ProductKernel(Kernel):
    """`out = epilogue(start + left @ right)` for one panel of columns, a tile of rows at a time.

    A tile's sums stay in registers. Elements of `left` are broadcast, so it may have any strides,
    and the rows of `right` are read as vectors.

    Arguments: the tiles, the depth, and the lanes of the last vector; `left` and its two strides;
    `right` and its row stride; `start` and its; the address and row stride of each of the
    epilogue's operands, of which the first is `out`; the epilogue's scalars.

    Attributes:
        is_ragged: Whether the last vector is only partly used.
        left_order: Which of left's axes is consecutive in memory, if one is.
        unroll: Divides the depth.
        epilogue: Its last step is the result.
    """

    rows: int
    vectors: int
    is_ragged: bool
    has_start: bool
    left_order: Literal["rows", "depth", "neither"]
    unroll: int
    epilogue: Formula

    def emit(self, code: Builder) -> None:
        _Tiles(self, code).emit()
        code.ret(WORD(0))


class _Tiles:
    def __init__(self, kernel: ProductKernel, code: Builder) -> None:
        self._kernel, self._code, self._lanes = kernel, code, code.processor.lanes
        self._tiles, self._depth, last_lanes = code.arguments(3)
        self._left, down, along = code.arguments(3)
        self._down = 4 if kernel.left_order == "rows" else down
        self._along = 4 if kernel.left_order == "depth" else along
        self._right, self._start = code.arguments(2), code.arguments(2)
        self._operands = [code.arguments(2) for _ in kernel.epilogue.operands]
        addresses = [address for address, _ in self._operands]
        self._epilogue = Evaluator(code, kernel.epilogue, self._lanes, addresses, [])
        self._masks: list[Any] = [None] * kernel.vectors
        if kernel.is_ragged:
            self._masks[-1] = code.first_lanes(last_lanes, self._lanes)

    def emit(self) -> None:
        self._code.loop(self._tiles, self._tile, [])

    def _tile(self, tile: Any, _carried: list[Any]) -> list[Any]:
        kernel, code = self._kernel, self._code
        top = code.mul(tile, WORD(kernel.rows))
        rows = [code.add(top, WORD(row)) for row in range(kernel.rows)]
        zero = code.constant(0, "float32", self._lanes)
        sums = [
            self._read_row(self._start, row) if kernel.has_start else [zero] * kernel.vectors
            for row in rows
        ]
        sums = self._accumulate(code.offset(self._left, top, self._down), sums)

        steps = kernel.epilogue.steps
        if len(steps) <= _CHEAP_STEPS and not any(s.primitive in POLYNOMIALS for s in steps):
            for row, vectors in zip(rows, sums, strict=True):
                self._finish(row, vectors)
            return []

        for row, vectors in zip(rows, sums, strict=True):
            for address, vector, mask in zip(
                self._row(self._operands[0], row), vectors, self._masks, strict=True
            ):
                code.write(address, vector, mask)

        def finish_stored(index: Any, _carried: list[Any]) -> list[Any]:
            row = code.add(top, index)
            self._finish(row, self._read_row(self._operands[0], row))
            return []

        return code.loop(WORD(kernel.rows), finish_stored, [])

    def _accumulate(self, left: Any, sums: list[list[Vector]]) -> list[list[Vector]]:
        kernel, code = self._kernel, self._code
        lines = [code.offset(left, row, self._down) for row in range(kernel.rows)]

        def as_tile(values: list[Any]) -> list[list[Vector]]:
            vectors = [Vector(code, value, "float32") for value in values]
            return [vectors[row * kernel.vectors :][: kernel.vectors] for row in range(kernel.rows)]

        def turn(index: Any, carried: list[Any]) -> list[Any]:
            tile = as_tile(carried)
            for ahead in range(kernel.unroll):
                depth = code.offset(WORD(ahead), index, kernel.unroll)
                right = self._read_row(self._right, depth)
                for line, totals in zip(lines, tile, strict=True):
                    place = code.offset(line, depth, self._along)
                    factor = code.read_one(place, "float32", self._lanes)
                    totals[:] = map(factor.multiply_add, right, totals)
            return [total.value for totals in tile for total in totals]

        turns = code.udiv(self._depth, WORD(kernel.unroll))
        return as_tile(code.loop(turns, turn, [total.value for row in sums for total in row]))

    def _finish(self, row: Any, sums: list[Vector]) -> None:
        operands = zip(self._kernel.epilogue.operands, self._operands, strict=True)
        places = [self._row(place, row, moves=operand.access == 1) for operand, place in operands]
        results = [
            self._epilogue.evaluate(addresses, mask, total)[len(self._kernel.epilogue.steps) - 1]
            for total, mask, *addresses in zip(sums, self._masks, *places, strict=True)
        ]
        for address, result, mask in zip(places[0], results, self._masks, strict=True):
            self._code.write(address, result, mask)

    def _row(self, place: list[Any], row: Any, *, moves: bool = True) -> list[Any]:
        """The address of each vector in a row of the matrix whose address and stride is `place`."""
        first = self._code.offset(place[0], row, place[1])
        stride = 4 * self._lanes * moves
        return [self._code.offset(first, vector, stride) for vector in range(self._kernel.vectors)]

    def _read_row(self, place: list[Any], row: Any) -> list[Vector]:
        pairs = zip(self._row(place, row), self._masks, strict=True)
        return [self._code.read(address, "float32", self._lanes, mask) for address, mask in pairs]


@dataclass(frozen=True)
class DotKernel(Kernel):
    """`out[i] = matrix[i] . vector`, for as many rows at a time as a vector has lanes.

    Their sums are added up across lanes together, which costs less than one row's does alone.
    Arguments: the rows, at least that many; the depth in vectors; `out` and its stride; `matrix`
    and its row stride; `vector`.
    """

    is_out_consecutive: bool

    def emit(self, code: Builder) -> None:
        rows, depth, out, out_stride, matrix, stride, vector = code.arguments(7)
        lanes = code.processor.lanes
        zero = code.constant(0, "float32", lanes)
        last_top = code.sub(rows, WORD(lanes))

        def block(index: Any, _carried: list[Any]) -> list[Any]:
            top = code.mul(index, WORD(lanes))
            top = code.select(code.icmp_signed("<", top, last_top), top, last_top)  # may overlap
            first = code.offset(matrix, top, stride)

            def turn(at: Any, sums: list[Any]) -> list[Any]:
                factor = code.read(code.offset(vector, at, 4 * lanes), "float32", lanes)
                line = code.offset(first, at, 4 * lanes)
                terms = (
                    code.read(code.offset(line, n, stride), "float32", lanes) for n in range(lanes)
                )
                pairs = zip(terms, sums, strict=True)
                return [
                    term.multiply_add(factor, zero.holding(total)).value for term, total in pairs
                ]

            sums = code.loop(depth, turn, [zero.value] * lanes)
            while len(sums) > 1:
                sums = [
                    code.fadd(
                        *(code.shuffle(a, b, list(range(odd, 2 * lanes, 2))) for odd in (0, 1))
                    )
                    for a, b in zip(sums[::2], sums[1::2], strict=True)
                ]
            if self.is_out_consecutive:
                code.write(code.offset(out, top, 4), zero.holding(sums[0]))
                return []
            for lane in range(lanes):
                place = code.offset(out, code.add(top, WORD(lane)), out_stride)
                code.write(place, zero.holding(code.shuffle(sums[0], sums[0], [lane])))
            return []

        code.loop(code.udiv(code.add(rows, WORD(lanes - 1)), WORD(lanes)), block, [])
        code.ret(WORD(0))


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """`out[i, j] = source[j, i]`, in square blocks that are one vector wide.

    Arguments: the blocks down and across `out`; `out` and its row stride; `source` and its.
    """

    def emit(self, code: Builder) -> None:
        down, across, out, out_stride, source, source_stride = code.arguments(6)
        lanes = code.processor.lanes
        half = lanes // 2

        def place(matrix: Any, stride: Any, i: Any, j: Any, row: int) -> Any:
            line = code.offset(matrix, code.offset(WORD(row), i, lanes), stride)
            return code.offset(line, j, 4 * lanes)

        def block(i: Any, j: Any) -> list[Any]:
            rows = [
                code.read(place(source, source_stride, j, i, row), "float32", lanes).value
                for row in range(lanes)
            ]
            # Each perfect shuffle moves one bit from a row's number to a column's.
            for _ in range(lanes.bit_length() - 1):
                rows = [
                    code.shuffle(
                        upper, lower, [first + n // 2 + n % 2 * lanes for n in range(lanes)]
                    )
                    for upper, lower in zip(rows[:half], rows[half:], strict=True)
                    for first in (0, half)
                ]
            for row, value in enumerate(rows):
                code.write(place(out, out_stride, i, j, row), Vector(code, value, "float32"))
            return []

        code.loop(across, lambda j, _: code.loop(down, lambda i, _: block(i, j), []), [])
        code.ret(WORD(0))
