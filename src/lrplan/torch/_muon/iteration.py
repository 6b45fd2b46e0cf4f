"""The Newton-Schulz iteration, on a batch of matrices of one shape.

A step is `X <- P X`, where `P = a + b G + c G G` and `G = X X'`. The next `G` is `P G P`. So a run
of steps can work on these small square matrices alone, and multiply `X` once by the product of its
`P`s. Each step of a run multiplies the rounding errors of `G` by up to `a * a`, about 12.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lrplan._updates.muon import COEFFICIENTS

_A, _B, _C = COEFFICIENTS
_SHORT_RUN, _LONG_RUN = 2, 5  # about as exact as single steps in bfloat16; far more so in float32
_RUNS_PAY_ABOVE = 1.5  # the long side over the short one
_SMALL = 128  # below this side, the CPU gains little from rounding more
_STRIP = 192  # rows that keep the CPU's kernels busy. Those for bfloat16 gain nothing from strips


class Method(NamedTuple):
    dtype: torch.dtype
    run: int  # steps between two products with the whole matrix


def method_for(weight: Tensor, short_side: int) -> Method:
    """By the device and the shape, never by timing: replicas must round alike."""
    if weight.dtype is torch.float64:
        return Method(torch.float64, _SHORT_RUN)
    if weight.is_cpu and short_side < _SMALL:
        return Method(torch.float32, _SHORT_RUN)
    if has_bfloat16_units(weight.device):
        return Method(torch.bfloat16, _SHORT_RUN)
    # An accelerator may round the factors of a float32 product.
    return Method(torch.float32, _LONG_RUN if weight.is_cpu else _SHORT_RUN)


@functools.cache
def has_bfloat16_units(device: torch.device) -> bool:
    """Where bfloat16 is emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    # oneDNN also calls it supported on those with AVX-512 alone, where it emulates.
    if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():  # noqa: SLF001
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # noqa: SLF001


def orthogonalised(matrices: Tensor, steps: int, eps: float, run: int) -> Tensor:
    """Each of the (count, rows, columns) with its singular values near 1. It spoils its input."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices.div_(norms.clamp_(min=max(eps, torch.finfo(norms.dtype).tiny)))
    _, rows, columns = matrices.shape
    if max(rows, columns) <= _RUNS_PAY_ABOVE * min(rows, columns):
        run = 1
    is_tall = rows > columns
    for done in range(0, steps, run):
        wide = matrices.mT if is_tall else matrices
        factor = _factor(_symmetric(wide, wide), min(run, steps - done))
        matrices = _product(matrices, factor.mT) if is_tall else _product(factor, matrices)
    return matrices


def _factor(gram: Tensor, steps: int) -> Tensor:
    """What so many steps multiply a matrix by, from its Gram matrix."""
    product = step = _polynomial(gram)
    for _ in range(steps - 1):
        gram = _symmetric(_symmetric(step, gram), step)
        step = _polynomial(gram)
        product = _symmetric(step, product)
    return product


def _polynomial(gram: Tensor) -> Tensor:
    result = _symmetric(gram, gram, is_polynomial=True)
    result.diagonal(dim1=1, dim2=2).add_(_A)
    return result


def _product(left: Tensor, right: Tensor) -> Tensor:
    """With `out`, which autocast leaves alone."""
    return torch.bmm(left, right, out=left.new_empty(*left.shape[:2], right.shape[2]))


def _symmetric(left: Tensor, right: Tensor, is_polynomial: bool = False) -> Tensor:
    """`left right'`, or `b left + c left right'`. It is symmetric, so the CPU does about half."""

    def strip(start: int, end: int) -> Tensor:
        factors = left[:, start:end], right[:, start:].mT
        if is_polynomial:
            return left[:, start:end, start:].clone().baddbmm_(*factors, beta=_B, alpha=_C)
        return _product(*factors)

    count, side, _ = left.shape
    strips = side // _STRIP if left.is_cpu and left.dtype is not torch.bfloat16 else 1
    if strips < 2:
        return strip(0, side)
    result, height = left.new_empty(count, side, side), -(-side // strips)
    for start in range(0, side, height):
        end = start + height
        result[:, start:end, start:] = upper = strip(start, end)
        result[:, end:, start:end] = upper[:, :, height:].mT
        if left is not right:  # rounding errors that are mirrored only in part grow much faster
            result[:, start:end, start:end].add_(upper[:, :, :height].mT).mul_(0.5)
    return result
