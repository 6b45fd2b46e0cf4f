"""`on_load`: whose saved state each parameter gets, in a model that was edited since the save."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from lrplan._errors import PlanError, nearest, quote, some, within
from lrplan._parameters.param import Model
from lrplan._parameters.patterns import select
from lrplan._plan.options import OnLoad


class Edit(NamedTuple):
    """What the entries of `on_load` did at one load."""

    rename: Mapping[str, str] = {}
    reset: frozenset[str] = frozenset()  # today's first names
    changes: tuple[str, ...] = ()  # in words


def renamed(name: str, rename: Mapping[str, str]) -> str:
    if not rename or (old := _entry_for(name, rename)) is None:
        return name
    return ".".join(filter(None, [rename[old], name[len(old) :].removeprefix(".")]))


def _entry_for(name: str, rename: Mapping[str, str]) -> str | None:
    """The longest run of leading segments that is listed."""
    while name and name not in rename:
        name = name.rpartition(".")[0]
    return name if name in rename else None


def joined(*several: OnLoad | None) -> OnLoad | None:
    """All their entries. Where two rename the same thing, the later wins."""
    given = [each for each in several if each]
    rename = {old: new for each in given for old, new in each.rename}
    reset = list(dict.fromkeys(pattern for each in given for pattern in each.reset or ()))
    return OnLoad(rename=rename or None, reset=reset or None) if rename or reset else None


def edit_of(
    wanted: OnLoad | None, saved_under: OnLoad | None, saved: Collection[str], model: Model
) -> Edit:
    """The work of the entries that the checkpoint, which has the names `saved`, did not know."""
    if not wanted:
        return Edit()
    spent = saved_under or OnLoad()
    rename = {old: new for old, new in wanted.rename if (old, new) not in spent.rename}
    whole = model.whole()
    # An entry may be for the part of the model that another optimizer trains.
    theirs = _beginnings(whole.by_name.keys() - model.by_name.keys()) if rename else set()
    ours = _beginnings(saved) if theirs else set()
    rename = {old: new for old, new in rename.items() if new not in theirs or old in ours}
    with within("on_load", "rename"):
        changes = list(_renames(rename, saved, model))
    patterns = [pattern for pattern in wanted.reset or () if pattern not in (spent.reset or ())]
    try:
        with within("on_load", "reset"):
            names = select(patterns, whole.by_name)
    except PlanError as mistake:
        mistake._fix += " `reset` takes today's names, after any `rename`."
        raise
    reset = dict.fromkeys(model.by_name[name].name for name in names if name in model.by_name)
    if reset:
        changes.append(f"on_load gives fresh moments to {some(reset)}")
    return Edit(rename, frozenset(reset), tuple(changes))


def _renames(rename: Mapping[str, str], saved: Collection[str], model: Model) -> Iterable[str]:
    """Each entry in words, once it is known to be no mistake."""
    sources: dict[str, str] = {}
    moved: dict[str | None, list[str]] = {}
    for name in saved if rename else ():
        today = renamed(name, rename)
        moved.setdefault(_entry_for(name, rename), []).append(today)
        if sources.setdefault(today, name) != name:
            raise PlanError(
                f"the saved {quote(sources[today])} and {quote(name)} would both be {quote(today)}",
                "Rename the one that is gone too, to any name that the model lacks.",
            )
    for old, new in rename.items():
        if old not in moved:
            advice = nearest(old, _beginnings(saved)) or f"They look like {some(saved)}. "
            raise PlanError(
                f"{quote(old)} begins no saved name",
                f"{advice}If the checkpoint has today's names already, remove the entry.",
            )
        makes_room = any(other == old for other in rename.values())
        if model.by_name.keys().isdisjoint(moved[old]) and not makes_room:
            advice = nearest(new, _beginnings(model.by_name))
            raise PlanError(
                f"{quote(old)} to {quote(new)} gives {some(moved[old])}, which the model lacks",
                advice.strip() or f"Its names look like {some(model.by_name)}.",
            )
        yield f"on_load renames {quote(old)} to {quote(new)}: {some(moved[old])}"


def _beginnings(names: Iterable[str]) -> set[str]:
    split = (name.split(".") for name in names)
    return {".".join(parts[: count + 1]) for parts in split for count in range(len(parts))}
