"""Vector operations of one Triton program on vectors in global memory, of any length.

A vector has STRIDE elements, and is processed in blocks of BLOCK. Several threads may read the same
element, so every store is enclosed in barriers.
"""

import triton
import triton.language as tl


@triton.jit
def store_block(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store `values` after all earlier loads of this program, and before all later ones."""
    tl.debug_barrier()
    tl.store(pointers, values, mask)
    tl.debug_barrier()


@triton.jit
def combine_vectors(
    output: tl.tensor,
    first_factor: tl.tensor,
    first: tl.tensor,
    second_factor: tl.tensor,
    second: tl.tensor,
    probe: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Set output = first_factor first + second_factor second, and return output . probe."""
    products = tl.zeros((BLOCK,), output.dtype.element_ty)
    for start in range(0, STRIDE, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < STRIDE
        values = first_factor * tl.load(first + offsets, mask, 0.0)
        values += second_factor * tl.load(second + offsets, mask, 0.0)
        products += values * tl.load(probe + offsets, mask, 0.0)
        store_block(output + offsets, values, mask)
    return tl.sum(products)
