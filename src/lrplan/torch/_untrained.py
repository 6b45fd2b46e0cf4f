"""Whether a matrix is still as it was drawn, or has been trained."""

import math

import torch.nn.functional as F
from torch import Tensor

from lrplan.torch._ranks import local

_MOST_ROWS = 256
_DEVIATIONS = 4


def looks_random(tensor: Tensor) -> bool:
    """Whether this rank's rows are as nearly square to each other as independent draws are.

    Training aligns them, even a little of it. A tiny matrix may have too few to show that.
    """
    if tensor.dim() < 2:
        return False
    has_batch_axis = tensor.dim() > 2 and len(tensor) == 1  # as a table of positions may
    rows = local(tensor.detach()).to_dense().flatten(0, int(has_batch_axis)).flatten(1)
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS) or 1].real.float().cpu()
    rows = rows[rows.any(1)]  # but for padding
    if not (pairs := math.comb(len(rows), 2)):
        return True
    rows = F.normalize(rows - rows.mean(), eps=1e-30)
    overlap = (rows @ rows.T).triu(1).square().sum().item() * rows.shape[1] / pairs
    # By chance that is a chi-squared over its degrees of freedom, whose cube root is about normal.
    return bool(overlap ** (1 / 3) < 1 + _DEVIATIONS * math.sqrt(2 / (9 * pairs)))
