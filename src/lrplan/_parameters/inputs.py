"""Telling the layers that take in a model's inputs: the evidence that a tower begins."""

from lrplan._parameters.param import Model, Param
from lrplan._parameters.tree import words_in
from lrplan._parameters.vocabulary import POSITION_WORDS, QUERY_WORDS

# Tables that no input is looked up in, or only one that conditions another.
_NO_VOCABULARY = {*POSITION_WORDS, *QUERY_WORDS, "wpe", "bias", "level", "time", "type", "mask"}
_NO_VOCABULARY |= {"class", "label", "codebook", "quantize", "quantizer"}
_TABLE_LEAVES = ("weight", "embedding", "embeddings")
_INPUT_AXES = {"weight": 1, "kernel": -2, "w": -2}


def is_vocabulary(model: Model, name: str) -> bool:
    """Whether it is a table of tokens."""
    param = model.by_name[name]
    if param.kind != "embedding" or len(param.shape) != 2:
        return False
    path = name.split(".")
    return (
        (path[-1] in _TABLE_LEAVES or not words_in(path[-1:]) & {"token", "tokens"})
        and not words_in(path[-3:]) & _NO_VOCABULARY
        and param.shape[0] >= min(param.shape[1], 16)
        and ".".join([*path[:-1], "bias"]) not in model.by_name  # or it is only named like one
    )


def channels(param: Param) -> int | None:
    """How many channels each output of a convolution sees; None for other parameters."""
    axis = _INPUT_AXES.get(param.name.rpartition(".")[2])
    return param.shape[axis] if axis and param.kind == "matrix" and len(param.shape) > 2 else None


def is_input(model: Model, name: str) -> bool:
    """Whether it takes in tokens, or the colours of an image."""
    param = model.by_name[name]
    if (count := channels(param)) is None:
        return is_vocabulary(model, name)
    is_patches = count < 5 and "patch" in words_in(name.split(".")[-3:])
    return len(param.shape) > 3 and (count == 3 or is_patches)
