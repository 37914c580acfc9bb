"""The processor that Numba compiles for, and the shapes that suit its registers."""

from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Processor:
    """
    Attributes:
        lanes: The float32 values in a vector.
        tile_rows, tile_vectors: A matrix product's tile of sums, which fills most registers.
    """

    triple: str
    name: str
    features: str
    lanes: int
    tile_rows: int
    tile_vectors: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes


def describe(triple: str, name: str, features: str) -> Processor:
    has = features.split(",")
    if "+avx512f" in has:
        shape = 16, 6, 4
    elif "+avx" in has:
        shape = 8, 6, 2
    elif triple.startswith(("aarch64", "arm64")):  # NEON loads each factor into a register first
        shape = 4, 5, 4
    else:
        shape = 4, 6, 2
    return Processor(triple, name, features, *shape)


PROCESSOR = describe(*cpu_target.target_context.codegen().magic_tuple())
