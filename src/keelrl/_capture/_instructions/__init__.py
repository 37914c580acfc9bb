"""Chooses the kernels for a loop or a product, and works out their arguments."""

from keelrl._capture._blocks import Instruction
from keelrl._capture._instructions._loops import for_loop
from keelrl._capture._instructions._products import dot_products, for_product, transposes
from keelrl._capture._instructions._sharing import shares
from keelrl._capture._instructions._steps import Addresses
from keelrl._capture._nodes import Loop, Product

__all__ = ["instructions", "shares"]


def instructions(node: Loop | Product, address: Addresses) -> list[Instruction]:
    if isinstance(node, Product):
        return list(for_product(node, address))
    special = [*transposes(node, address), *dot_products(node, address)]
    return special or [for_loop(node, address)]
