"""Python state on the paths that the example does not take, and that a dry run therefore does not see.

What the paths leave differently, or what every call changes, is replaced by an unknown value. All paths are
then exported again, and must give the same program. A tensor that only such a path writes is no constant.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from xpuc.compiler.frontend.eager.dry_run import DryRun
from xpuc.compiler.frontend.eager.snapshots import Place, differing_places
from xpuc.compiler.frontend.eager.stand_ins import Needed, UnknownsLog, stand_in
from xpuc.compiler.frontend.paths.explore import export_paths
from xpuc.compiler.frontend.paths.join import forks_of
from xpuc.compiler.frontend.sizes.branches import are_same_graphs
from xpuc.compiler.frontend.sizes.ranges import Axis
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some


def export_stateless_paths(
    model: object, export: Callable[[], ExportedProgram], empty_axes: Collection[Axis], dry_run: DryRun
) -> ExportedProgram:
    """As `export_paths`. `export` ends each call with `dry_run.note_sizes`, and restores the snapshot."""
    dry_run.endings.clear()
    read_before = set(dry_run.unchanged.read)
    program = export_paths(model, export, empty_axes)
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
    differing = (differing_places(a, b, _look_alike) for a, b in itertools.pairwise(dry_run.endings))
    places = list(dict.fromkeys(itertools.chain(*differing, dry_run.moving)))

    def is_same_without(answers: Mapping[str, bool]) -> UnknownsLog | None:
        probe = UnknownsLog(answers)

        def export_without() -> ExportedProgram:
            with _hiding(places, probe, dry_run):
                return export()

        with contextlib.suppress(Exception, Needed):
            other = export_paths(model, export_without, empty_axes)
            return probe if are_same_graphs(program, other) and not probe.is_stuck else None
        return None

    if places:
        probe = is_same_without({})
        if not probe or (probe.questions and not is_same_without(dict.fromkeys(probe.questions, True))):
            raise XpucError(
                f"the model changes {list_some([place.name for place in places])} in a call, and a later one "
                f"depends on that on some side of the branch at {list_some(sites)}; a compiled model keeps "
                "only parameters and buffers between calls, each in its first shape and dtype",
                "give register_buffer a tensor of its full size, or make it an input and a result. "
                "If it changes only once, make the model take that side before compiling it",
            )
    return program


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


@contextlib.contextmanager
def _hiding(places: Collection[Place], probe: UnknownsLog, dry_run: DryRun) -> Iterator[None]:
    with dry_run.restoring():
        for place in places:
            if place.can_be_set():
                place.set(stand_in(probe, place.name, place.get()))
        yield
