"""What a framework's graph of operations tells: where blocks end, and which inputs feed what."""

from collections.abc import Iterator

from lrplan._parameters.structure import Graph


def stretches(graph: Graph) -> Iterator[list[str]]:
    """The segments of each stretch in which the data branches and then joins again."""
    last_read = {source: step for step, (_, sources) in enumerate(graph) for source in sources}
    begin = reach = 0
    for step in range(len(graph)):
        if reach <= step:  # all the data passes through this step
            if any(len(set(sources)) > 1 for _, sources in graph[begin : step + 1]):
                yield [segment for segment, _ in graph[begin : step + 1] if segment]
            begin = step + 1
        reach = max(reach, last_read.get(step, 0))


def by_inputs(graph: Graph) -> dict[frozenset[int], Graph]:
    """The graph in pieces, each of the steps that the same inputs feed."""
    inputs: list[frozenset[int]] = []
    pieces: dict[frozenset[int], list[tuple[str, list[int]]]] = {}
    places = []  # of each step in its piece
    for step, (segment, sources) in enumerate(graph):
        reaching = frozenset(each for source in sources for each in inputs[source])
        inputs.append(reaching or frozenset([step]))
        piece = pieces.setdefault(inputs[step], [])
        places.append(len(piece))
        piece.append((segment, [places[s] for s in sources if inputs[s] == inputs[step]]))
    return dict(pieces)
