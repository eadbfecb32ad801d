"""From a planned module to one target's variant: its kernels, buffers and launches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch_mlir import ir

from xpuc.compiler.codegen.cache import KernelCache, generate_with
from xpuc.compiler.codegen.generate import Generated, refusals_of, work_of
from xpuc.compiler.codegen.spirv.kernel import ENTRY
from xpuc.compiler.debug_info import DebugInfoWriter
from xpuc.format.manifest import MAIN, Buffer, Kernel, Launch, Probe, Program, Trial, Update, Variant
from xpuc.format.sizes import Size
from xpuc.ir.dialect import BARRIER, BUFFERS, INTO, ValueAttributes
from xpuc.ir.dispatches import Dispatch, dispatches_of
from xpuc.ir.expr import Expr, is_nonnegative, minimum, product, to_size, total
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.ops import data_of, element_bytes, is_tensor
from xpuc.ir.origin import Origin, Refusal, origins_of, refusal_error
from xpuc.ir.root_ops import Attention
from xpuc.ir.shapes import Shapes
from xpuc.runtime.execution.memory import FAULT_BYTES
from xpuc.support.progress import add_kernels
from xpuc.targets.profiles import Target

_MOST_TRIALS = 8
_ARITHMETIC = {f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "maximum", "minimum")}


@dataclass
class VariantBuilder:
    target: Target
    cache: KernelCache
    dump: Callable[[str, str], None] | None = None
    """Told each kernel's name and its text in the `spirv` dialect."""
    tunable: bool = False
    modules: dict[str, bytes] = field(default_factory=dict)
    _kernels: dict[str, tuple[int, Generated]] = field(default_factory=dict)
    _described: list[Kernel] = field(default_factory=list)
    _trials: list[Trial] = field(default_factory=list)
    _buffers: list[Buffer] = field(default_factory=list)
    _named: dict[tuple[str, object], int] = field(default_factory=dict)
    _refusals: list[Refusal] = field(default_factory=list)
    _debug: DebugInfoWriter = field(default_factory=DebugInfoWriter)
    _prefix: str = ""
    """Put before the names of kernels, to tell a probe's from the model's."""

    def build(self, module: ir.Module, probes: Mapping[str, ir.Module]) -> Variant:
        """`probes` are the planned modules of the known-answer tests, by element type."""
        buffers, built = self._programs(module)
        self.modules |= self._debug.members(self.target.name)  # Before the probes add their launches.
        tests = tuple(self._probe(element, probe) for element, probe in probes.items())
        if self._refusals:
            raise refusal_error(self._refusals, f"cannot be compiled for {self.target.name}")
        generated = [each for _, each in self._kernels.values()]
        uses_matrices = any(each.binary.uses_matrices for each in generated)
        return Variant(
            self.target.name,
            self.target.flavour,
            self.target.family,
            features=tuple(sorted({feature for each in generated for feature in each.binary.features})),
            subgroup_size=self.target.subgroup_size if uses_matrices else None,
            matrix=self.target.matrix if uses_matrices else None,
            kernels=tuple(self._described),
            buffers=buffers,
            init=built.pop(INIT),
            programs=built,
            probes=tests,
            trials=tuple(self._trials),
        )

    def _programs(self, module: ir.Module, prefix: str = "") -> tuple[tuple[Buffer, ...], dict[str, Program]]:
        self._buffers, self._named, self._prefix = [], {}, prefix
        with module.context, ir.Location.unknown():
            shapes = Shapes(module)
            ordered = sorted(programs(module), key=lambda function: function.name != INIT)
            built = {function.name: self._program(function, shapes) for function in ordered}
        return tuple(self._buffers), built

    def _probe(self, element: str, module: ir.Module) -> Probe:
        buffers, built = self._programs(module, f"probe_{element}_")
        return Probe(PROBE_DTYPES[element], *PROBE_SHAPE, buffers, built[INIT], built[MAIN])

    def _buffer(self, key: tuple[str, object], buffer: Buffer) -> int:
        if key not in self._named:
            self._named[key] = len(self._buffers)
            self._buffers.append(buffer)
        return self._named[key]

    def _program(self, function: Function, shapes: Shapes) -> Program:
        places = self._place(function, shapes)
        launches: list[Launch] = []
        faults: list[str] = []
        barrier = False
        for call, dispatch in dispatches_of(function, shapes).items():
            barrier |= BARRIER.is_on(call)
            if all(shapes.count(result) == 0 for result in dispatch.results):
                continue
            buffers = [places[value] for value in (*call.operands, *call.results)]
            if launch := self._launch(dispatch, buffers, faults, barrier):
                launches.append(launch)
                self._debug.add_launch(function.name, call, dispatch)
                barrier = False

        returns = function.returns
        return Program(
            tuple(launches),
            inputs=tuple(places[value] for value, each in function.takes.items() if each.input is not None),
            outputs=tuple(
                places[value] for value, each in returns if not each.state and each.derived is None
            ),
            updates=tuple(
                Update(self._named["weight", each.state], places[value])
                for value, each in returns
                if each.state
            ),
            faults=tuple(faults),
        )

    def _place(self, function: Function, shapes: Shapes) -> dict[ir.Value, int]:
        """The variant's buffer for each of a program's values."""
        numbers = {
            result: number
            for call in function.operations
            for result, number in zip(call.results, INTO.of(call), strict=True)
        }
        derived = {
            numbers[value]: each.derived for value, each in function.returns if each.derived is not None
        }
        planned = []
        for number, nbytes in enumerate(BUFFERS.of(function.op)):
            if number in derived:
                planned.append(self._buffer(("derived", derived[number]), Buffer("derived", nbytes)))
            else:
                planned.append(self._buffer((function.name, number), Buffer("arena", nbytes)))

        places: dict[ir.Value, int] = {}
        for value, each in function.takes.items():
            if each.buffer is not None:
                places[value] = planned[each.buffer]
            elif each.derived is not None:
                places[value] = self._named["derived", each.derived]
            elif name := each.weight or each.state:
                nbytes = shapes.count(value).offset * element_bytes(value)
                places[value] = self._buffer(("weight", name), Buffer("weight", nbytes, name))
        for value, into in numbers.items():
            places[value] = self._named["weight", into] if isinstance(into, str) else planned[into]
        return places

    def _oversized(self, dispatch: Dispatch) -> list[Refusal]:
        """Its results that no call could allocate. The runtime checks those that depend on the call."""
        limit = self.target.max_allocation
        return [
            Refusal.of(result.owner, f"its result takes more than the {limit:,} bytes of one allocation")
            for result in dispatch.results
            if is_nonnegative(dispatch.nbytes(result) - limit - 1)
        ]

    def _launch(
        self, dispatch: Dispatch, buffers: list[int], faults: list[str], barrier: bool
    ) -> Launch | None:
        self._refusals += self._oversized(dispatch)
        found = self._kernel(dispatch)
        if found is None:
            return None
        number, generated = found
        scalars: list[Size] = list(generated.symbols)
        if dispatch.asserts or dispatch.stops_after_fault:
            buffers.append(self._buffer(("fault", None), Buffer("fault", FAULT_BYTES)))
        if dispatch.asserts:
            scalars.append(len(faults) + 1)
            faults += map(_fault_message, dispatch.asserts)
        origins = _origins(dispatch)
        sizes = [to_size(dispatch.nbytes(result)) for result in dispatch.results]
        return Launch(
            number,
            tuple(buffers),
            (*scalars, 0),  # The runtime puts the first group of each slice there.
            (to_size(generated.binary.groups), 1, 1),
            barrier,
            tuple(dict.fromkeys(origin.operator for origin in origins)),
            to_size(work_of(dispatch, self.target)),
            flops=to_size(_flops_of(dispatch)),
            nbytes=to_size(_bytes_of(dispatch)),
            sources=tuple(dict.fromkeys(origin.site for origin in origins if origin.site)),
            writes=tuple(zip(buffers[len(dispatch.arguments) :], sizes, strict=False)),
            iterations=to_size(generated.binary.iterations),
        )

    def _kernel(self, dispatch: Dispatch) -> tuple[int, Generated] | None:
        """Dispatches that read the same apart from their names and locations share a kernel."""
        function = dispatch.function
        text = function.op.get_asm(use_local_scope=True, assume_verified=True).replace(
            f"@{function.name}(", "("
        )
        if text not in self._kernels:
            if refusals := refusals_of(dispatch):
                self._refusals += refusals
                return None
            generated = self.cache.generate(text, dispatch, self.target)
            name = self._prefix + function.name
            self._described.append(self._add_module(name, generated))
            if self.tunable and not self._prefix:
                self._add_trials(name, dispatch, generated)
            self._kernels[text] = (len(self._kernels), generated)
            add_kernels()
            if self.dump:
                self.dump(name, generated.binary.text)
        return self._kernels[text]

    def _add_module(self, name: str, generated: Generated) -> Kernel:
        member, binary = f"{self.target.name}/{name}.spv", generated.binary
        self.modules[member] = binary.spirv
        subgroup_size = self.target.subgroup_size if binary.uses_matrices else None
        return Kernel(
            member, ENTRY, binary.group_size, binary.local_memory, generated.schedule, subgroup_size
        )

    def _add_trials(self, name: str, dispatch: Dispatch, own: Generated) -> None:
        """For the first kernel with each problem: itself, and the most promising of the other tiles."""
        choice, described = own.choice, self._described[-1]
        if (
            choice is None
            or not choice.ranked[1:]
            or any(each.problem == choice.problem for each in self._trials)
        ):
            return
        for number, tile in enumerate(dict.fromkeys((choice.chosen, *choice.ranked[:_MOST_TRIALS]))):
            generated = generate_with(tile, dispatch, self.target) if number else own
            kernel = self._add_module(f"{name}_trial_{number}", generated) if number else described
            groups = (to_size(generated.binary.groups), 1, 1)
            self._trials.append(Trial(described.module, choice.problem, tile, kernel, groups))


def _origins(dispatch: Dispatch) -> list[Origin]:
    """Equal fills are one op, with the first one's origin. So a fill counts only where it is all there is."""

    def is_fill(op: ir.Operation) -> bool:
        if op.name != "linalg.generic":
            return False
        generic = dispatch.shapes.generic(op)
        reads = (generic.reads(place) and is_tensor(each) for place, each in enumerate(generic.operands))
        return not any(reads) and all(step.name == "arith.constant" for step in generic.steps)

    ops = [op for op in dispatch.function.operations if op.name not in ("arith.constant", "tensor.empty")]
    return [origin for op in [op for op in ops if not is_fill(op)] or ops for origin in origins_of(op)]


def _fault_message(op: ir.Operation) -> str:
    origin = Refusal.of(op).origin
    return f"{origin.operator}: {data_of(op, 'msg', str)}" + f" ({origin.site})" * bool(origin.site)


def _flops_of(dispatch: Dispatch) -> Expr:
    """Floating-point operations as the model states them: `exp` is one, and nothing counts twice."""
    shapes, counts = dispatch.shapes, []
    for op in dispatch.function.operations:
        if op.name == "linalg.generic":
            generic = shapes.generic(op)
            if steps := sum(map(_is_arithmetic, generic.steps)):
                counts.append(
                    (dispatch.steps if generic is dispatch.runs else product(shapes.extents(generic))) * steps
                )
    if dispatch.attention:
        counts.append(_attention_flops(dispatch.attention, shapes))
    return total(counts)


def _bytes_of(dispatch: Dispatch) -> Expr:
    """Each buffer once, but no more of it than the kernel can reach: a few rows of an embedding table."""
    shapes = dispatch.shapes
    reach = product(dispatch.extents)
    if dispatch.attention:
        reach = total(map(shapes.count, dispatch.attention.inputs))
    reads = [(tensor, reach * len(list(tensor.uses))) for tensor in dispatch.arguments if is_tensor(tensor)]
    writes = [(tensor, product(dispatch.extents)) for tensor in dispatch.results]
    return total(
        minimum(shapes.count(tensor), most) * element_bytes(tensor) for tensor, most in reads + writes
    )


def _is_arithmetic(step: ir.Operation) -> bool:
    return step.name in _ARITHMETIC or (
        step.name.startswith("math.") and isinstance(step.result.type, ir.FloatType)
    )


def _attention_flops(attention: Attention, shapes: Shapes) -> Expr:
    """The two GEMMs, over the scores that a causal mask leaves."""
    *batch, rows, depth = shapes.of(attention.query)
    keys, width = shapes.of(attention.value)[-2:]
    twice_the_scores = rows * keys * 2
    if attention.is_causal:
        side = minimum(rows, keys)
        twice_the_scores = side * (side + 1) + (rows - side) * keys * 2
    return product(batch) * twice_the_scores * (depth + width)


# The program of the matrix unit's known-answer test, which goes through the same stages as a model.

PROBE_DTYPES: dict[str, Literal["float16", "bfloat16"]] = {"f16": "float16", "bf16": "bfloat16"}

PROBE_SHAPE = (19, 44, 512)
"""Rows, columns and depth: several instructions each way, and sides that end in the middle of one."""


def matrix_elements(module: ir.Module) -> list[str]:
    """The 16-bit types in which the dispatches of a fused module multiply matrices."""
    with module.context, ir.Location.unknown():
        shapes = Shapes(module)
        dispatches = (
            each for program in programs(module) for each in dispatches_of(program, shapes).values()
        )
        found = {each.matrix_element for each in dispatches}
    return sorted(element for element in found if element)


def probe_module(element: str, context: ir.Context) -> ir.Module:
    """As the front end would import what `xpuc.format.manifest.Probe` describes."""
    rows, columns, depth = PROBE_SHAPE
    left, right = f"tensor<{rows}x{depth}x{element}>", f"tensor<{depth}x{columns}x{element}>"
    product, widened = f"tensor<{rows}x{columns}xf32>", f"tensor<{rows}x{depth}xf32>"
    module = ir.Module.parse(
        f"""module {{
          func.func @main(%left: {left}, %right: {right}) -> ({product}, {widened}) {{
            %zero = arith.constant 0.0 : f32
            %empty = tensor.empty() : {product}
            %zeros = linalg.fill ins(%zero : f32) outs(%empty : {product}) -> {product}
            %product = linalg.matmul ins(%left, %right : {left}, {right})
                outs(%zeros : {product}) -> {product}
            %room = tensor.empty() : {widened}
            %widened = linalg.map {{arith.extf}} ins(%left : {left}) outs(%room : {widened})
            return %product, %widened : {product}, {widened}
          }}
        }}""",
        context,
    )
    (main,) = programs(module)
    main.argument_attributes = [ValueAttributes(input="left"), ValueAttributes(weight="right")]
    with context:
        main.commit()
    return module
