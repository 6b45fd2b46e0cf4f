"""Telling whether a step that was cut short had moved the weights."""

import torch
from torch import Tensor, nn

from lrplan.torch._ranks import local

_MOST_ENTRIES = 1024


class Witness:
    """A sample of the last weight to be updated. It is compared only after an exception."""

    def __init__(self) -> None:
        self.weight: Tensor | None = None
        self._sample: tuple[Tensor, Tensor] | None = None

    def look(self) -> None:
        weight, self.weight, self._sample = self.weight, None, None
        if weight is not None and not weight.is_meta:
            view = local(weight.detach())
            if type(view) in (Tensor, nn.Parameter) and view.layout is torch.strided:
                if (apart := view.numel() // _MOST_ENTRIES) > 1:
                    view = view.as_strided((_MOST_ENTRIES,), (apart,))
                self._sample = view, view.clone()

    def has_moved(self) -> bool:
        return self._sample is not None and not torch.equal(*self._sample)

    def forget(self) -> None:
        """The sample would keep a weight alive that the model lets go."""
        self._sample = None
