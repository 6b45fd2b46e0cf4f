"""A module that lies beside a tower's stacks, and the reasons to doubt where it is listed."""

import functools
from dataclasses import dataclass
from typing import Literal

from lrplan._parameters.inputs import channels, is_input
from lrplan._parameters.param import Param, words
from lrplan._parameters.tree import Node, Stack, features, matrices, sizes, width, words_in
from lrplan._parameters.vocabulary import (
    ATTENTION_WORDS,
    PLAIN_NORMS,
    likely_side,
    may_be_a_head,
    side_by_name,
)

Guess = Literal["before", "between", "after"]


@dataclass
class Loose:
    node: Node
    holder: Node
    stacks: list[Stack]  # those in the holder, in the order in which they run

    @functools.cached_property
    def leader(self) -> Param:
        """Its first matrix, or else its first parameter. The rest go where that does."""
        return next(matrices(self.node.model, self.node.names), next(self.node.params()))

    @functools.cached_property
    def takes_an_image(self) -> bool:
        convolutions = (param.name for param in self.node.params() if channels(param))
        return any(is_input(self.node.model, name) for name in convolutions)

    @functools.cached_property
    def normalises_a_table(self) -> bool:
        """Whether it is a norm that is listed after a table, among blocks that end in their own."""
        if self.node not in self._siblings:
            return False  # a bare tensor
        ending = self.stacks[-1].blocks[-1][-1].split(".")[-2:-1]
        if not _is_norm(self.node) or ending != [self.node.path[-1]]:
            return False
        before = self._siblings[self._siblings.index(self.node) - 1]
        return all(param.kind == "embedding" for param in before.params())

    @functools.cached_property
    def cannot_feed(self) -> bool:
        """Whether it has layers, and none gives out a size that the first block has."""
        model = self.node.model
        given = {features(model, param.name)[1] for param in matrices(model, self.node.names)}
        return bool(given) and given.isdisjoint(sizes(model, self.stacks[0].blocks[0]))

    @functools.cached_property
    def guess(self) -> Guess:
        """By whether it could take in what the last block gives out."""
        model, leader = self.node.model, self.leader
        first, last = self.stacks[0].blocks[0], self.stacks[-1].blocks[-1]
        if leader.kind != "matrix":
            size = max(leader.shape, default=1)
            is_early = size in sizes(model, first) and size not in sizes(model, last)
        else:
            rank = max((len(param.shape) for param in matrices(model, last)), default=9)
            is_early = self._takes not in sizes(model, last) or len(leader.shape) > rank
        return "before" if is_early else "after"

    @functools.cached_property
    def doubt_if_listed_first(self) -> Guess | None:
        """A transformer's only norm outside its blocks may be listed before them, and run last."""
        if self.node.path[-1] not in PLAIN_NORMS or not self._is_attention:
            return None
        if any(_is_norm(each) for each in self._siblings[self._siblings.index(self.node) + 1 :]):
            return None
        # Blocks that normalise their output need no norm at the end. They have two or three
        # norms, with biases. A class that is named after its norms is a variant that moves them.
        block = map(self.node.model.by_name.__getitem__, self.stacks[0].blocks[0])
        norms = {param.name.rpartition(".")[0] for param in block if param.kind == "norm"}
        if len(self.node.names) == 1 or len(norms) > 3 or "norm" in words(self.holder.type):
            return "after"
        return None if self.holder.type else "before"

    @functools.cached_property
    def doubt_if_listed_last(self) -> Guess | None:
        """Its name, its shape or its neighbours may say that it does not run last."""
        title = self.node.path[-1:]
        if title[0] not in self.holder.children:
            return None  # a bare tensor
        side = side_by_name((*title, self.leader.name.rpartition(".")[2]), self.leader.kind)
        if _is_norm(self.node):
            is_only = sum(map(_is_norm, self._siblings)) == 1
            if side and is_only and len(self.node.names) == 1 and self._is_attention:
                return "after"  # as above, these blocks need a norm at the end
            # Of a transformer's several norms, only one that is named so is known to be the last.
            # One with a number belongs to the layer before it.
            is_open = self.node.stem == title[0] and self._is_attention
            likely = likely_side(title)
            if side is None and not is_only and (is_open if likely is None else likely):
                return "before"
        if side and may_be_a_head(self.leader, title[0]):
            return "after"
        if side is not None or self.leader.kind != "matrix" or self.takes_an_image:
            return None
        if self._may_be_between():
            return "between"
        return "before" if likely_side(title) is not False and self._may_feed() else None

    @property
    def _takes(self) -> int:
        return features(self.node.model, self.leader.name)[0]

    @functools.cached_property
    def _siblings(self) -> list[Node]:
        return list(self.holder.children.values())

    @property
    def _is_attention(self) -> bool:
        names = (name for block in self.stacks[0].blocks for name in block)
        return any(words_in(name.split(".")) & ATTENTION_WORDS for name in names)

    def _may_be_between(self) -> bool:
        """Whether it may run between an encoder and its decoder, as a VAE's code does."""
        halves = {stack.path[len(self.holder.path) :][:1] for stack in self.stacks}
        if not {("encoder",), ("decoder",)} <= halves:
            return False
        reads_decoder = self._takes in sizes(self.node.model, self.stacks[-1].blocks[-1])
        is_last = self.node is self._siblings[-1] or likely_side(self.node.path[-1:]) is False
        return not (reads_decoder and is_last)

    def _may_feed(self) -> bool:
        """Whether it follows an input in the listing, or fits the first block and not the last."""
        model, depth = self.node.model, len(self.holder.path)
        last = self.stacks[-1].blocks[-1]
        begin = self._siblings.index(self.holder.children[last[0].split(".")[depth]]) + 1
        between = self._siblings[begin : self._siblings.index(self.node)]
        if between and len(between[-1].names) == 1 and is_input(model, between[-1].names[0]):
            return True
        given = (features(model, p.name)[1] for each in between for p in each.params())
        offered = {*sizes(model, last), *given}
        takes, gives = features(model, self.leader.name)
        is_read = takes in offered or takes % width(model, last) == 0 or takes == 1
        return (
            len(self.leader.shape) == 2
            and not is_read
            and gives == width(model, self.stacks[0].blocks[0]) > takes
        )


def _is_norm(node: Node) -> bool:
    return all(param.kind == "norm" for param in node.params())
