"""A model's parameters, as far as files of its weights tell them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrplan._checkpoints.by_name import RUN_KEY
from lrplan._errors import PlanError, quote, some, warn
from lrplan._parameters.param import Model, Param, natural_order, without_wrappers, words
from lrplan.tools._files import Stored, contents, nested, reading
from lrplan.tools._keys import MOST_LISTED, Keys
from lrplan.tools._pickles import Inert
from lrplan.tools._states import is_torch_optimizer

ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pdparams")
_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|_mean|_variance|num_batches_tracked|inv_freq|masked_bias)$"
)
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_THE_MODEL = {"model", "module", "net", "network", "state", "dict", "pytorch"}
State = Mapping[str, Any]


def state_in(path: Path, keys: Keys) -> State:
    """The tensors by name: of one file, of an index of shards, or of all shards of a series."""
    if path.name.endswith(".index.json"):
        with reading(path, "an index of shards"):
            names = json.loads(path.read_bytes())["weight_map"].values()
            files = [path.with_name(name) for name in sorted(set(names))]
    else:
        files = _all_shards(path)
    return {name: each for file in files for name, each in _state_dict(file, keys).items()}


def state_in_folder(folder: Path, keys: Keys) -> State:
    """Files whose names differ only in numbers are one model. Empty if there are no weights."""
    series = defaultdict(list)
    for ending in ENDINGS:
        for file in sorted(folder.glob(f"[!.]*{ending}")):
            series[re.sub(r"[-_]?\d+(-of-\d+)?", "", file.name)].append(file)
        if series:
            break
    if not series:
        return {}
    sizes = {name: sum(file.stat().st_size for file in files) for name, files in series.items()}
    files = series[name := _pick(sizes, folder, keys)]
    if (index := folder / f"{name}.index.json").exists():
        return state_in(index, keys)
    shards = dict.fromkeys(shard for file in files for shard in _all_shards(file))
    return {name: each for file in shards for name, each in _state_dict(file, keys).items()}


def _all_shards(file: Path) -> list[Path]:
    if not (found := _SHARD.search(file.name)) or not file.exists():
        return [file]
    before, after = file.name[: found.start(1)], file.name[found.end(1) :]
    shards = sorted(
        each
        for each in file.parent.iterdir()
        if re.fullmatch(rf"{re.escape(before)}\d+{re.escape(after)}", each.name)
    )
    if len(shards) < int(found[2]):
        raise PlanError(
            f"{file.parent}: holds {len(shards):,} of the {int(found[2]):,} shards "
            f"{quote(f'{before}*{after}')}",
            "Download the rest.",
        )
    return shards


def _state_dict(file: Path, keys: Keys) -> State:
    tree, gaps = contents(file)
    candidates = {}
    with reading(file, "weights"):
        for key, node in nested(tree, is_torch_optimizer):
            state = {name: value for name, value in node.items() if _stored(value)}
            is_named = all(isinstance(name, str) and name != RUN_KEY for name in node)
            if is_named and 2 * len(state) >= len(node) and size_of(state):
                candidates[key] = state
    if not candidates and file.suffix == ".safetensors":
        return dict(tree)  # a shard may hold only integers
    if not candidates:
        fix = f"Name a file with the model's weights, or use package.module:factory. {gaps}"
        raise PlanError(f"{file}: holds no model's state_dict", fix.strip())
    return candidates[_pick({key: size_of(state) for key, state in candidates.items()}, file, keys)]


def _pick(sizes: dict[str, int], source: Path, keys: Keys) -> str:
    """The one that is asked for; or else that which is called the model; or else the largest."""
    if (asked := keys.one_among(sizes, source)) is not None:
        return asked

    def is_the_model(key: str) -> bool:
        return all(word in _THE_MODEL or f".{word}" in ENDINGS for word in words(key))

    picked = max(sizes, key=lambda key: (is_the_model(key), sizes[key]))
    if others := [key for key in sizes if key != picked]:
        warn(
            f"{source}: the model is taken to be {quote(picked)}, not "
            f"{some(others, MOST_LISTED)}; --key picks another"
        )
    return picked


def _stored(value: Any) -> Stored | None:
    if hasattr(value, "is_floating_point"):
        return Stored(tuple(value.shape), value.is_floating_point() or value.is_complex())
    if isinstance(value, Inert) and type(value).__name__ == "tuple":  # Paddle's (name, array)
        value = value.arguments[0][-1]
    if isinstance(value, Inert) and type(value).__name__ == "_reconstruct":  # a NumPy array
        _, shape, dtype, *_ = value.state
        return Stored(shape, dtype.arguments[0].startswith(("f", "c", "u2")))  # u2 is bfloat16
    return value if isinstance(value, Stored) else None


def size_of(state: Mapping[Any, Any]) -> int:
    tensors = filter(None, map(_stored, state.values()))
    return sum(math.prod(each.shape) or 1 for each in tensors if each.is_real)


def described(state: State) -> Model:
    tensors = {name: each for name, value in state.items() if (each := _stored(value))}
    # Headers and indices are sorted, and know no ties.
    ordered = not any(isinstance(value, Stored) for value in state.values())
    # A quantized layer has its weight in integers, and tables beside or below it.
    packed = {n for n, each in tensors.items() if not each.is_real and n.endswith("weight")}
    quantized = {name.rpartition(".")[0] for name in packed}
    tied = defaultdict(list)
    for name in tensors if ordered else sorted(tensors, key=natural_order):
        layer, _, leaf = name.rpartition(".")
        is_table = layer in tensors or (layer in quantized and leaf != "bias")
        if name in packed or not (is_table or _is_buffer(name, tensors[name])):
            tied[_address(state[name]) or name, tensors[name].shape].append(name)
    prefix = "module." if all(names[0].startswith("module.") for names in tied.values()) else ""
    params = []
    for (_, shape), names in tied.items():
        first, *aliases = (without_wrappers(name.removeprefix(prefix)) for name in names)
        params.append(Param(first, shape, aliases=aliases, frozen=names[0] in packed))
    if packed:
        warn(f"{len(packed):,} weights are quantized: they are shown as frozen, and as packed")
    warn(
        f"a weights file holds only names and shapes, so kinds {'' if ordered else 'and depths '}"
        f"are a guess, and so is which tensors are buffers "
        f"({len(tensors) - sum(map(len, tied.values())):,} left out); what is frozen "
        f"{'' if ordered else 'or tied '}is not known"
    )
    return Model(tuple(params), ordered=ordered)


def _is_buffer(name: str, tensor: Stored) -> bool:
    is_attention_mask = name.endswith(".bias") and len(tensor.shape) == 4
    return not tensor.is_real or is_attention_mask or bool(_BUFFER.search(name))


def _address(tensor: Any) -> int:
    """Equal for tied tensors, or 0 where it is not known."""
    is_dense = str(getattr(tensor, "layout", "")) == "torch.strided"
    return int(tensor.data_ptr()) if is_dense else 0
