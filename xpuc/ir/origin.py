"""Where an op came from in the user's model, kept in its MLIR location, and errors that say so.

As text, an origin reads `loc("aten.linear#7"("Head.forward"("model.py":12:0)))`. A name `user-f64` around it
marks float64 that the user asked for.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch_mlir import ir

from xpuc.support.errors import XpucError
from xpuc.support.sites import Site
from xpuc.support.wording import count

_USER_F64 = "user-f64"
_MOST_SITES = 5


@dataclass(frozen=True)
class Origin:
    operator: str
    """What the user called, before any decomposition: `aten.layer_norm`."""
    file: str = ""
    line: int = 0
    function: str = ""
    user_f64: bool = False
    call: int = 0
    """Tells apart the calls that one line makes, as it does in a loop or in a repeated layer."""

    def location(self, context: ir.Context | None = None) -> ir.Location:
        place = ir.Location.file(self.file, self.line, 0, context=context)
        frame = ir.Location.name(self.function, place, context=context)
        name = f"{self.operator}#{self.call}" if self.call else self.operator
        location = ir.Location.name(name, frame, context=context)
        return ir.Location.name(_USER_F64, location, context=context) if self.user_f64 else location

    @property
    def site(self) -> str:
        """`model.py:41 in Whiten.forward`, or as much of it as is known."""
        return str(Site(self.file, self.line, self.function))


def origins_of(source: ir.Operation | ir.OpView | ir.Location) -> list[Origin]:
    """Each origin in a location, once. A fused location has several."""
    location = source if isinstance(source, ir.Location) else source.location
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(origin for part in location.locations for origin in origins_of(part)))
    if isinstance(location, ir.CallSiteLoc):
        return origins_of(location.callee) or origins_of(location.caller)
    if not isinstance(location, ir.NameLoc):
        return []
    frame = location.child_loc
    if location.name_str == _USER_F64:
        return [replace(origin, user_f64=True) for origin in origins_of(frame)]
    if not (isinstance(frame, ir.NameLoc) and isinstance(frame.child_loc, ir.FileLineColLoc)):
        return origins_of(frame)
    operator, _, call = location.name_str.partition("#")
    place = frame.child_loc
    file = "" if place.filename == "-" else place.filename  # MLIR's spelling of no file
    return [Origin(operator, file, place.start_line, frame.name_str, call=int(call or 0))]


def origin_of(source: ir.Operation | ir.OpView | ir.Location) -> Origin | None:
    return next(iter(origins_of(source)), None)


@dataclass(frozen=True)
class Refusal:
    """A call that cannot be compiled."""

    origin: Origin
    reason: str = ""

    @classmethod
    def of(cls, op: ir.Operation | ir.OpView, reason: str = "") -> "Refusal":
        """Blame the call that `op` came from, or else that of an op around it, or else `op` by its name."""
        holder = op.operation
        while holder is not None and holder.name != "func.func":
            if origin := origin_of(holder):
                return cls(origin, reason)
            holder = holder.parent
        return cls(Origin(op.operation.name), reason)


def refusal_error(
    refusals: Iterable[Refusal],
    problem: str = "cannot be compiled",
    hint: str | None = None,
) -> XpucError:
    """One error for them all. It opens with "2 operators <problem>" and has a row for each source line."""
    calls: dict[str, dict[tuple[str, str], set[Origin]]] = {}
    files = set()
    for refusal in refusals:
        files.add(refusal.origin.file)
        sites = calls.setdefault(refusal.origin.operator, {})
        sites.setdefault((refusal.origin.site, refusal.reason), set()).add(refusal.origin)

    rows = []
    for operator, sites in calls.items():
        places = [f"{site} ({reason})".lstrip() if reason else site for site, reason in sites]
        if len(places) > _MOST_SITES:
            places[_MOST_SITES - 1 :] = [f"and {len(places) - _MOST_SITES + 1} more lines"]
        rows.append((operator, count(len(set().union(*sites.values())), "use"), places[0]))
        rows += [("", "", place) for place in places[1:]]

    name_width, uses_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    table = [f"  {name:{name_width}}  {uses:{uses_width}}  {place}".rstrip() for name, uses, place in rows]
    return XpucError(
        "\n".join([f"{count(len(calls), 'operator')} {problem}", *table]), hint or _way_around(files)
    )


def _way_around(files: Iterable[str]) -> str:
    if all(Site(file).is_editable for file in files):
        way = "move them outside the compiled module"
    else:
        way = "if you have the model as a module, compile the parts that do not use them, with entries="
    return f"{way}; docs/reference/operators.md lists what is supported"
