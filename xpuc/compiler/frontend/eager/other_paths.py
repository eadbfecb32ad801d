"""Python state on the paths that the example does not take, and that a dry run therefore does not see.

From its first fork on, an export is watched as a dry run is. What the paths leave differently, what every
call changes, and each clock is replaced by an unknown value. All paths are then exported again, and must give
the same program. A tensor that only such a path writes is no constant.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from xpuc.compiler.frontend.capture.interception import module_of, runs_in_eager
from xpuc.compiler.frontend.eager.dry_run import DryRun
from xpuc.compiler.frontend.eager.python_state import MOST_PROBES, draw_error
from xpuc.compiler.frontend.eager.snapshots import Place, differing_places
from xpuc.compiler.frontend.eager.stand_ins import Needed, UnknownsLog, stand_in
from xpuc.compiler.frontend.paths.explore import export_paths
from xpuc.compiler.frontend.paths.join import forks_of
from xpuc.compiler.frontend.sizes.branches import are_same_graphs
from xpuc.compiler.frontend.sizes.ranges import Axis
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_FORWARDING = (
    "torch.utils._contextlib",
    "torch.utils._pytree",
    "torch._functorch.",
    "torch._dynamo.eval_frame",
)
"""They call the model's functions, though their names are those of tracing's modules."""
_CALLING_HOOKS = ("importlib", "logging", "xpuc.")


def export_stateless_paths(
    model: object, export: Callable[[], ExportedProgram], empty_axes: Collection[Axis], dry_run: DryRun
) -> ExportedProgram:
    """As `export_paths`. `export` ends each call with `dry_run.note_sizes`, and restores the snapshot."""
    dry_run.endings.clear()
    read_before = set(dry_run.unchanged.read)
    watcher = partial(dry_run.snapshot.ready_to_watch, partial(_is_models, set()))
    explore = partial(export_paths, model, empty_axes=empty_axes, watcher=watcher)
    program = explore(export)
    if not (sites := forks_of(program)):
        return program
    if stale := dry_run.note_writes(_written_weights(program), program.constants):
        if stale & read_before:
            raise XpucError(
                f"a side of the branch at {list_some(sites)} writes a tensor whose value another entry point "
                "has read into Python",
                "give an example that takes that side",
            )
        return export_stateless_paths(model, export, empty_axes, dry_run)
    _refuse_dependence(program, explore, export, dry_run)
    return program


def _is_models(others: set[CodeType], frame: FrameType) -> bool:
    """Whether the model has made this call, and not export. `others` gathers the code that export calls."""
    caller = frame.f_back
    assert caller is not None
    module = module_of(caller)
    is_eager = module.startswith(_FORWARDING) or (
        runs_in_eager(caller) and not module.startswith(_CALLING_HOOKS)
    )
    is_models = is_eager and caller.f_code not in others
    (others.discard if is_models else others.add)(frame.f_code)
    # What fx generates for a graph is no module's, and holds export's own objects.
    return is_models and "__name__" in frame.f_globals


def _refuse_dependence(
    program: ExportedProgram,
    explore: Callable[[Callable[[], ExportedProgram]], ExportedProgram],
    export: Callable[[], ExportedProgram],
    dry_run: DryRun,
) -> None:
    plans: list[Mapping[str, bool]] = [{}]
    pairs = itertools.pairwise(dry_run.endings)
    differing = [place for a, b in pairs for place in differing_places(a, b, _look_alike)]
    changed = list(dict.fromkeys(dry_run.snapshot.with_other_names([*differing, *dry_run.moving])))
    if not (places := list(dict.fromkeys([*changed, *dry_run.snapshot.unrepeatable]))):
        return
    for count in itertools.count(1):
        probe, is_same = UnknownsLog(plans.pop()), False
        with contextlib.suppress(Exception, Needed):
            is_same = are_same_graphs(program, explore(partial(_export_without, places, probe, export)))
        if probe.is_stuck or not is_same or count == MOST_PROBES:
            raise _dependence_error(probe, changed or places, forks_of(program))
        if not (plans := [*plans, *probe.other_answers()]):
            return


def _export_without(
    places: Collection[Place], probe: UnknownsLog, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    for place in places:
        if place.can_be_set():
            place.set(stand_in(probe, place.name, place.get()))
    return export()


def _dependence_error(probe: UnknownsLog, places: Collection[Place], sites: list[str]) -> XpucError:
    if probe.uses and probe.last_use()[0].is_drawn_:
        return draw_error("the model", *probe.last_use())
    return XpucError(
        f"the model changes {list_some([place.name for place in places])} in a call, and a later one "
        f"depends on that on some side of the branch at {list_some(sites)}; a compiled model keeps "
        "only parameters and buffers between calls, each in its first shape and dtype",
        "give register_buffer a tensor of its full size, or make it an input and a result. "
        "If it changes only once, make the model take that side before compiling it",
    )


def _written_weights(program: ExportedProgram) -> list[str]:
    specs, written = program.graph_signature, written_nodes(program.graph)
    in_place = (
        spec for spec, node in zip(specs.input_specs, program.graph.nodes, strict=False) if node in written
    )
    return [spec.target for spec in (*in_place, *specs.output_specs) if spec.target]


def _look_alike(a: Any, b: Any) -> bool:
    """Each export makes its own tensors and hooks."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (type(a), a.dtype, str(a.shape)) == (type(b), b.dtype, str(b.shape))
    return type(a) is type(b) and (not isinstance(a, int | float | str) or a == b)
