"""What the field's common words say of a layer. A side is True before the blocks, False after."""

from lrplan._parameters.param import Param, words
from lrplan._parameters.tree import Path

LISTS_OF_BLOCKS = {"h", "layer", "layers", "block", "blocks", "resblocks", "stage", "stages"}
STEM_WORDS = {"embed", "embedding", "embeddings", "embedder", "emb", "stem", "wte", "wpe"}
POSITION_WORDS = {"pos", "position", "positions", "positional", "rel", "relative", "distance"}
QUERY_WORDS = {"query", "queries"}
ATTENTION_WORDS = {"attn", "attention"}
MIDDLE_WORDS = {"mid", "middle", "bottleneck", "bridge"}
NECK_WORDS = {"neck", "fpn", "pyramid", "lateral", "laterals", "aux", "predictor"}
HEAD_WORDS = {"head", "heads", "classifier", "pooler"}

# Words that place a parameter wherever it is listed: modules are not always built in the order
# in which they run.
_FEEDS = STEM_WORDS | POSITION_WORDS
_FOLLOWS = {*HEAD_WORDS, *NECK_WORDS, "final", "logit", "logits", "predictions", "unembed"}
_FOLLOWS_WHOLE = {"ln_f", "norm_f", "embed_out", "project_out", "temperature", "score"}
# These undo a word that feeds: a detector's `class_embed` is its head, and a U-Net's an input.
_PREDICTED = {"class", "bbox", "box", "mask", *QUERY_WORDS}
# Words that decide only where the order says nothing.
PLAIN_NORMS = {"norm", "ln", "layernorm", "layer_norm"}
_LIKELY_FOLLOWS = {"out", "output", "readout", "post", "last", "top"}
_LIKELY_FOLLOWS_WHOLE = {*PLAIN_NORMS, "encoder_norm", "fc", "fc_norm"}
_LIKELY_FEEDS = {"in", "inp", "input", "pre", "patch", "token", "tokens", "init", "shared"}


def side_by_name(path: Path, kind: str) -> bool | None:
    for outer, segment in zip(("", *path), path, strict=False):
        own = set(words(segment))
        if segment.isdecimal() and LISTS_OF_BLOCKS.intersection(words(outer)):
            break  # the words inside a block tell only of their place in it
        if segment.lower() in _FOLLOWS_WHOLE or own & _FOLLOWS:
            return False
        if own & _FEEDS:
            return None if own & _PREDICTED and len(path) > 1 else True
    return True if kind == "embedding" else None


def likely_side(path: Path) -> bool | None:
    for segment in path:
        if _LIKELY_FEEDS.intersection(words(segment)):
            return True
        if segment.lower() in _LIKELY_FOLLOWS_WHOLE or _LIKELY_FOLLOWS.intersection(words(segment)):
            return False
    return None


def may_be_a_head(param: Param, segment: str) -> bool:
    """Whether a linear layer that is named after embeddings may be the one that gives them out."""
    own = set(words(segment))
    is_linear = param.kind == "matrix" and len(param.shape) == 2
    return is_linear and bool(own & STEM_WORDS and own - _FEEDS - _LIKELY_FEEDS)
