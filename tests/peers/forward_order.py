"""When a forward pass reaches each parameter, and from which inputs. It uses nothing of lrplan.

A tower is what the same inputs feed, so a model with one input has one. Where there are more,
attention stays in the tower of its queries: T5 has one for the source and one for the target.
"""

from typing import NamedTuple

import torch
import torch.fx.experimental._config as shapes_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

NOTHING = frozenset()


class Use(NamedTuple):
    time: int
    tower: frozenset
    is_last: bool = True  # whether no other matrix takes in what it gives


class _Flow(TorchDispatchMode):
    """Follows each tensor's inputs, and the parameters in it that have yet to meet an input."""

    def __init__(self, model, inputs):
        super().__init__()
        self.uses, self.time, self.known = {}, 0, {}
        self.several, self.attended = len(inputs) > 1, {}
        self.origins, self.latest = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.matrices = {name for name, p in model.named_parameters() if p.ndim > 1}
        for name, tensor in model.named_parameters():
            self.origins[tensor] = (NOTHING, frozenset([name]))
        for name, tensor in inputs.items():
            self.origins[tensor] = (frozenset([name]), NOTHING)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        result = self._run(op, args, kwargs, tensors)
        if op.__name__.startswith("new_") or "_like" in op.__name__:
            return result  # these take only a shape from their argument
        origins = [self.origins[each] for each in tensors if each in self.origins]
        tower = NOTHING.union(*(inputs for inputs, _ in origins))
        waiting = NOTHING.union(*(params for _, params in origins))
        if tower and self.several and op.__name__.startswith(("bmm", "baddbmm")):
            tower = self._attend(*(self.origins.get(t, (NOTHING,))[0] for t in tensors[-2:]))
        latest = NOTHING.union(*(self.latest.get(each, NOTHING) for each in tensors))
        if tower:
            self.time += 1
            for name in waiting:
                self.uses.setdefault(name, Use(self.time, tower))
            if waiting & self.matrices:
                self.uses |= {name: self.uses[name]._replace(is_last=False) for name in latest}
                latest = waiting & self.matrices
            waiting = NOTHING
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if op._schema.is_mutable:
            outputs += [each._base for each in outputs if each._base is not None]
        for each in outputs if origins else ():
            self.origins[each], self.latest[each] = (tower, waiting), latest
        return result

    def _attend(self, queries, keys):
        """The tower of a product of queries and keys. It takes in the layers that made the keys."""
        queries = queries or frozenset(["learned queries"])
        since = self.attended.get(queries, self.time)
        if keys == queries:
            self.attended[queries] = self.time
        elif self.attended.get(keys, 0) < since:
            for name, use in self.uses.items():
                if use.tower == keys and use.time > since:
                    self.uses[name] = use._replace(tower=queries)
        return queries

    def _run(self, op, args, kwargs, tensors):
        if not any(each.is_meta for each in tensors):
            return op(*args, **kwargs)
        # Meta tensors hold no values, so what asks for one gets a fixed answer.
        if op is torch.ops.aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 1
        if op is torch.ops.aten._to_copy.default and str(kwargs.get("device")) == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if op.__name__.startswith("nms"):
            return torch.empty(len(args[0]), dtype=torch.long, device="meta")
        if not all(each.is_meta for each in tensors) and "index" not in op.__name__:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        if op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)
        # Meta kernels are written in Python, and blocks repeat: work each shape out once.
        key = (op, repr(tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        if key not in self.known:
            self.known[key] = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, _blank, self.known[key])


def _layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _blank(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def first_uses(model, inputs, call=None):
    """When the pass first uses each parameter of a layer. `inputs` are tensors by name."""
    flow = _Flow(model, inputs)
    with torch.no_grad(), shapes_config.patch(meta_nonzero_assume_all_nonzero=True), flow:
        call(model, **inputs) if call else model(**inputs)
    # A tensor that a module holds beside its layers, such as a class token, is an input.
    parents = {
        name
        for name, module in model.named_modules()
        if any(list(child.parameters()) for child in module.children())
    }
    return {name: use for name, use in flow.uses.items() if name.rpartition(".")[0] not in parents}
