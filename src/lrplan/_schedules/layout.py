"""Laying a list of phases out along a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction

from lrplan._errors import PlanError, in_any_run, within
from lrplan._schedules.clock import GIVE_TOTAL, Clock, Frame, Units
from lrplan._schedules.curves import Constant, Curve, Pieces
from lrplan._schedules.lengths import UPDATES, Span
from lrplan._schedules.phase import Phase, Phases, missing_level

MAX_LAYOUTS = 10_000


def fit(phases: Phases, frame: Frame, level: float | None = None) -> Curve:
    """The phases as one curve, which holds its end value once they are over."""
    begins: list[int] = []
    curves: list[Curve] = []
    edges = lay_out(phases, frame)
    for index, phase in enumerate(phases):
        begin, end = edges[index], edges[index + 1]
        if begin is None or begin == end:
            continue
        if level is None and frame.absolute and index:
            # With a warmup of length 0 skipped, its target is the only level there is.
            level = phases[index - 1]._written().get("to")
        with _inside(phases, index):
            curves.append(phase._fit(frame.when_ending(end), begin, end, level))
            level = None if end is None else curves[-1].ending(end)
        begins.append(begin)
    if (end := edges[-1]) is not None:
        begins.append(end)
        curves.append(Constant(_level_after(phases, frame) if level is None else level))
    return curves[0] if len(curves) == 1 else Pieces(tuple(begins[1:]), tuple(curves))


def check_shape(key: str, value: object) -> None:
    """If a key holds a schedule, report now the mistakes that no total and no units could mend."""
    if not isinstance(value, Phases):
        return
    units = Units(updates_per_epoch=1, samples_per_update=1, tokens_per_update=1)
    frame = Frame.of_run(Clock(((0, units),)), Span(Fraction(10**18)))
    try:
        with within(key):
            fit(value, replace(frame, absolute=key != "schedule"))
    except PlanError as mistake:
        if mistake._in_any_run:
            raise


def _level_after(skipped: Phases, frame: Frame) -> float:
    if not frame.absolute:
        return 1.0
    if "to" not in skipped[-1]._written():
        raise missing_level("to")
    return float(skipped[-1]._written()["to"])


def lay_out(phases: Phases, frame: Frame) -> list[int | None]:
    """Where each phase begins, and last where they end: None if they never do."""
    if next(frame.layouts) > MAX_LAYOUTS:
        raise in_any_run(
            f"needs more than the limit of {MAX_LAYOUTS:,} cycles and parts to be laid out",
            "Nest fewer repeats, or give them lengths.",
        )
    spans: list[Span | None] = []
    for index, phase in enumerate(phases):
        with _inside(phases, index):
            spans.append(span := phase._own_length(frame))
            if span:
                frame.updates(span)  # a missing total or unit is best reported from here
    endless = spans[-1] is None and phases[-1]._endless
    if endless:
        spans.pop()
    open_ended = [index for index, span in enumerate(spans) if span is None]
    if open_ended:
        with _inside(phases, open_ended[-1]):
            _check_open_ended(phases, open_ended, frame)

    edges = [frame.begin]
    for phase, span in zip(phases, spans[: open_ended[0] if open_ended else None], strict=False):
        assert span
        edges.append(_end_of(phase, span, edges[-1], frame))
    needed = edges[-1] - frame.begin
    if open_ended:
        assert frame.end is not None
        closing = [frame.end]
        for span in reversed(spans[open_ended[0] + 1 :]):
            assert span
            closing.append(frame.before(closing[-1], span))
        needed += frame.end - closing[-1]
        edges += [max(edge, edges[-1]) for edge in reversed(closing)]
    _check_room(needed, spans, frame)
    return [*edges, None] if endless else [*edges]


def _end_of(phase: Phase, span: Span, begin: int, frame: Frame) -> int:
    end = frame.after(begin, span)
    # Cycles are rounded one by one. If they are over, they took as long as they did at that time.
    for then in map(frame.when_ending, () if phase.length else (begin + 1, end)):
        with suppress(PlanError):
            if then is not frame and (own := phase._own_length(then)):
                ended = frame.after(begin, own)
                if frame.clock.when_ending(ended).counts_like(then.clock):
                    return ended
    return end


def _check_open_ended(phases: Phases, open_ended: list[int], frame: Frame) -> None:
    if len(open_ended) > 1:
        other = phases[open_ended[0]]._name
        raise in_any_run(
            f"has no length, and neither has {other}",
            "Only one phase can take what is left of total. Give the others a length.",
        )
    if frame.end is None:
        raise PlanError(
            "has no length, and there is no total for it to fill",
            f"Give it a length, as in `{phases[open_ended[0]]._name}: 1000`. Or: {GIVE_TOTAL}",
        )
    if frame.end <= frame.begin:
        raise PlanError(
            f"would begin at update {frame.begin:,}, but the run ends at {frame.end:,}",
            "Raise total, or give the phase a length.",
        )


def _check_room(needed: int, spans: list[Span | None], frame: Frame) -> None:
    # Each length that is not in updates may have been rounded up by half an update.
    slack = sum(span is not None and span.unit != UPDATES for span in spans) // 2
    if needed and frame.end is not None and needed > frame.end - frame.begin + slack:
        since = f" from update {frame.begin:,}" if frame.begin else ""
        raise PlanError(
            f"the phases take {needed:,} updates, but there are "
            f"{max(frame.end - frame.begin, 0):,}{since} to the end",
            'Shorten them, write their lengths as shares like "10%", or raise total.',
        )


@contextmanager
def _inside(phases: Phases, index: int) -> Iterator[None]:
    with within(*([index] if len(phases) > 1 else []), phases[index]._name):
        try:
            yield
        except OverflowError:
            fix = "Use a smaller factor, or a shorter length."
            raise PlanError("grows beyond any number", fix) from None
