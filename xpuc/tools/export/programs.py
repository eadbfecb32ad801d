"""An entry point as C functions: one that holds a call to its signature, and one for each variant."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import (
    Buffer,
    Check,
    Copy,
    Cut,
    If,
    Instruction,
    Launch,
    Let,
    Program,
    Read,
    Signature,
    Split,
    TensorSpec,
    Tree,
    While,
    walk,
)
from xpuc.format.sizes import INT64, Size, format_size, symbols_in
from xpuc.format.symbols import find_sources
from xpuc.runtime.execution.memory import fault_error
from xpuc.tools.export import syntax
from xpuc.tools.export.data import DataFile
from xpuc.tools.export.expressions import Scope, real_symbols, substituted
from xpuc.tools.export.steps import Code, Steps, sizes_argument

_NUMBERS = {"size": ("int64", "integer"), "real": ("float64", "real"), "truth": ("bool", "truth")}
"""For each kind of result that the host computes: its dtype, and its member of a `Tensor`'s `number`."""


def results_of(signature: Signature) -> list[TensorSpec]:
    """The outputs, and then each number among the results as a tensor without axes."""
    numbers = enumerate(_numbers_in(signature.result))
    return [*signature.outputs, *(TensorSpec(f"number_{i}", _NUMBERS[n.kind][0], ()) for i, n in numbers)]


def format_type(spec: TensorSpec) -> str:
    return f"{spec.dtype}[{', '.join(map(format_size, spec.shape))}]"


def _numbers_in(tree: Tree) -> Iterator[Tree]:
    if tree.kind in _NUMBERS:
        yield tree
    for child in tree.children:
        yield from _numbers_in(child)


def _bytes_of(spec: TensorSpec) -> Size:
    return ("*", count_bytes(spec.dtype, ()), *spec.shape)


def _function(head: str, body: Iterable[str]) -> str:
    return f"static int {head} {{\n{syntax.indented(body)}\n}}"


def _part_calls(function: str, cuts: Sequence[Cut]) -> Iterator[str]:
    for place, cut in enumerate(cuts):
        for buffer, bounds in zip(cut.buffers, pairwise(cut.bounds), strict=False):
            yield f"TRY({function}(e, {place}, {buffer}, (Part){syntax.row(cut.axis, *bounds)}));"


class EntryPoint:
    """What the variants share of one: its tables, its symbols, and the function that binds those."""

    def __init__(
        self, source: syntax.Source, name: str, signature: Signature, programs: Iterable[Program]
    ) -> None:
        self.signature, self.stem = signature, syntax.identifier(name)
        self._members = {(symbol.name, False): "" for symbol in signature.symbols}
        for program in programs:
            reals = real_symbols(program.instructions)
            setters = (each for each in walk(program.instructions) if isinstance(each, Let | Read))
            self._members.update({(each.symbol, each.symbol in reals): "" for each in setters})
        for place, key in enumerate(self._members):
            self._members[key] = f"s{place}_{syntax.identifier(key[0])}"

        members = [f"{'double' if real else 'Size'} {each};" for (_, real), each in self._members.items()]
        self.symbols, self.bind = source.unique("Symbols"), source.unique("bind")
        source.parts.append(
            f"typedef struct {{\n{syntax.indented(members or ['char none;'])}\n}} {self.symbols};"
        )
        body = ["(void)s;"] * (not signature.symbols) + [*self._binding(), "return check_defined(e);"]
        source.parts.append(_function(f"{self.bind}(Executor *e, {self.symbols} *s)", body))

        def specs(tensors: Sequence[TensorSpec], new_values: dict[int, int]) -> str:
            rows = (
                syntax.row(
                    *map(syntax.string, (spec.name, format_type(spec))),
                    *(syntax.dtype(spec.dtype), len(spec.shape), new_values.get(place, syntax.NONE)),
                )
                for place, spec in enumerate(tensors)
            )
            return source.table("TensorSpec", "tensors", rows)

        results = results_of(signature)
        tables = specs(signature.inputs, dict(signature.mutations)), specs(results, {})
        counts = len(signature.inputs), len(signature.outputs), len(results)
        self.row = syntax.row(syntax.string(name), *tables, *counts)
        """Its `Entry`."""

    def scope(self, reals: set[str]) -> Scope:
        return Scope({n: each for (n, real), each in self._members.items() if real == (n in reals)}, reals)

    def _binding(self) -> Iterator[str]:
        """As `bind_symbols` does."""
        signature, scope, sources = self.signature, self.scope(set()), find_sources(self.signature)
        origins = {
            name: f"axis {axis} of {signature.inputs[i].name!r}" for name, (i, axis) in sources.items()
        }
        for name, (index, axis) in sources.items():
            extent, value = signature.inputs[index].shape[axis], f"e->inputs[{index}].shape[{axis}]"
            if extent != name:
                lowered = ("*", -1, substituted(extent, name, 0))
                slope = scope.size(("+", substituted(extent, name, 1), lowered))
                value = f"solve(e, add(e, {value}, {scope.size(lowered)}), {slope})"
            yield f"{scope.symbol(name)} = {value};"
        for index, spec in enumerate(signature.inputs):
            for axis, extent in enumerate(spec.shape):
                if isinstance(extent, str) and sources[extent] == (index, axis):
                    continue
                detail = "".join(f", and {origins[name]} sets {name}" for name in sorted(symbols_in(extent)))
                refusal = f"refuse_shape(e, {index}, {syntax.string(detail)})"
                yield f"REQUIRE(e->inputs[{index}].shape[{axis}] == {scope.size(extent)}, {refusal});"
        for symbol in (each for each in signature.symbols if each.name in sources):
            member, upper = scope.symbol(symbol.name), symbol.upper
            bounds = [f"{member} >= {syntax.integer(symbol.lower)}"]
            bounds += [f"{member} <= {upper}"] if upper is not None and upper in INT64 else []
            texts = f"{origins[symbol.name]} sets ", f", but the model was compiled for {symbol}"
            refusal = scope.failure("BAD_ARGUMENT", texts[0], [symbol.name], texts[1])
            yield f"REQUIRE({' && '.join(bounds)},\n        {refusal});"
        for check in signature.checks:
            needs = (
                f"the model needs {format_size(check.left)} {check.relation} {format_size(check.right)}, but "
            )
            refusal = scope.failure("BAD_ARGUMENT", needs, sources, f": {check.message}")
            yield f"REQUIRE({scope.condition(check)},\n        {refusal});"
        for layout in signature.layouts:
            strides = sizes_argument(list(map(scope.size, layout.strides)))
            offset = -1 if layout.offset is None else layout.offset
            yield f"TRY(check_layout(e, {layout.input}, {offset}, {strides}));"


class ProgramWriter:
    """The programs of one variant."""

    def __init__(
        self,
        source: syntax.Source,
        data: DataFile,
        constants: dict[int, int],
        buffers: Sequence[Buffer],
        state_bytes: dict[int, int],
    ) -> None:
        """`state_bytes` are by the index of the state's buffer."""
        self._source, self._data, self._constants = source, data, constants
        self._buffers, self._state_bytes = buffers, state_bytes
        self.backups: dict[int, int] = {}
        """For a state's buffer, the arena that keeps its old value. Those follow the variant's buffers."""
        self._scope, self._steps = Scope({}, set()), self._new_steps()

    def init(self, program: Program, parts: Sequence[Sequence[Launch]]) -> str:
        """Its `Program`. The last part launches nothing, and brings what only entry points need."""
        body = []
        for part in parts:
            self._steps.extend(part)
            body += [*self._flush(), "TRY(submit_part(e));"]
        name = self._source.unique("init")
        self._source.parts.append(_function(f"{name}(Executor *e)", [*body, "return submit_part(e);"]))
        return self._row(name, program, 0)

    def entry(self, entry: EntryPoint, program: Program) -> str:
        """Its `Program`."""
        self._scope, signature = entry.scope(real_symbols(program.instructions)), entry.signature
        body = [f"{entry.symbols} symbols = {{0}}, *s = &symbols;", f"TRY({entry.bind}(e, s));"]
        body += self._by_split(program.cases, partial(self._uploads, signature))
        self._steps.barrier()
        body += [*self._statements(program.instructions), *self._ending(signature, program)]
        name = self._source.unique(f"run_{entry.stem}")
        self._source.parts.append(_function(f"{name}(Executor *e)", body))

        undo = self._new_steps()
        for state in (each.state for each in program.updates if program.faults and each.source != each.state):
            undo.transfer(Code.COPY, self.backups[state], state, nbytes=self._state_bytes[state])
        return self._row(name, program, undo.store() if undo else 0)

    def _row(self, function: str, program: Program, undo: int) -> str:
        messages = [str(fault_error(program.faults, 1 + place)) for place in range(len(program.faults))]
        faults = self._data.listed(b"".join(syntax.text_bytes(each) + b"\0" for each in messages))
        return syntax.row(function, undo, faults, len(messages), bool(program.updates))

    def _new_steps(self) -> Steps:
        return Steps(self._data, self._buffers, self._constants)

    def _flush(self) -> list[str]:
        steps, self._steps = self._steps, self._new_steps()
        return [steps.statement(self._scope)] if steps else []

    def _by_split(self, splits: Sequence[Split], write: Callable[[Split], Iterable[str]]) -> list[str]:
        """The statements for the first that holds. If there is only one, its steps stay in `_steps`."""
        if not splits[1:]:
            return list(write(splits[0]))
        before = self._flush()
        blocks = [f"{{\n{syntax.indented([*write(each), *self._flush()])}\n}}" for each in splits]
        tests = [f"if ({self._scope.size(each.condition)}) " for each in splits[:-1]]
        return [*before, " else ".join(map(str.__add__, [*tests, ""], blocks))]

    def _uploads(self, signature: Signature, split: Split) -> Iterator[str]:
        self._transfer_whole(Code.UPLOAD, split.inputs, signature.inputs)
        return _part_calls("upload_part", split.inputs)

    def _downloads(self, signature: Signature, split: Split) -> list[str]:
        self._transfer_whole(Code.DOWNLOAD, split.outputs, signature.outputs)
        return []

    def _transfer_whole(self, code: Code, cuts: Sequence[Cut], specs: Sequence[TensorSpec]) -> None:
        for cut, spec in zip(cuts, specs, strict=True):
            if not cut.bounds:
                self._steps.transfer(code, *cut.buffers, nbytes=_bytes_of(spec))

    def _statements(self, instructions: Sequence[Instruction]) -> Iterator[str]:
        """The last launches stay in `_steps`."""
        reads: list[Read] = []
        for each, following in zip(instructions, [*instructions[1:], None], strict=False):
            if isinstance(each, Launch | Copy):
                self._steps.extend([each])
            elif isinstance(each, Read):
                reads.append(each)
                if not isinstance(following, Read):
                    yield from self._reading(reads)
                    reads = []
            else:
                yield from self._flush()
                yield self._on_host(each)

    def _reading(self, reads: Sequence[Read]) -> Iterator[str]:
        self._steps.barrier()
        for read in reads:
            self._steps.transfer(Code.DOWNLOAD, read.buffer, nbytes=count_bytes(read.dtype, ()))
        yield from self._flush()
        yield "TRY(submit(e, false));"
        for place, read in enumerate(reads):
            function = "read_real" if "float" in read.dtype else "read_integer"
            value = f"{function}(e, {place}, (DLDataType){syntax.dtype(read.dtype)})"
            yield f"{self._scope.symbol(read.symbol)} = {value};"

    def _on_host(self, each: Let | Check | If | While) -> str:
        scope = self._scope
        if isinstance(each, Let):
            value = scope.real(each.value) if each.symbol in scope.reals else scope.size(each.value)
            return f"{scope.symbol(each.symbol)} = {value};"
        if isinstance(each, Check):
            names = sorted(symbols_in(each.left) | symbols_in(each.right))
            refusal = scope.failure(
                "MODEL_FAULT", each.message + " (" * bool(names), names, ")" * bool(names)
            )
            return f"REQUIRE({scope.condition(each)},\n        {refusal});"
        if isinstance(each, While):
            return f"while ({scope.size(each.condition)}) {self._block(each.body, 'TRY(end_iteration(e));')}"
        text = f"if ({scope.size(each.condition)}) {self._block(each.then)}"
        return f"{text} else {self._block(each.otherwise)}" if each.otherwise else text

    def _block(self, instructions: Sequence[Instruction], *last: str) -> str:
        return f"{{\n{syntax.indented([*self._statements(instructions), *self._flush(), *last])}\n}}"

    def _ending(self, signature: Signature, program: Program) -> Iterator[str]:
        """The outputs are read before the state is updated, since either may name a state's old value."""
        scope = self._scope
        self._steps.barrier()
        for place, spec in enumerate(signature.outputs):
            yield f"TRY(set_shape(e, {place}, {sizes_argument(list(map(scope.size, spec.shape)))}));"
        yield from self._by_split(program.cases, partial(self._downloads, signature))
        steps = self._steps
        updates = [each for each in program.updates if each.source != each.state]
        sources = {each.source for each in updates}
        saved = [each.state for each in updates if program.faults or each.state in sources]
        for state in saved:
            backup = self.backups.setdefault(state, len(self._buffers) + len(self.backups))
            steps.transfer(Code.COPY, state, backup, nbytes=self._state_bytes[state])
        steps.barrier()
        for each in updates:
            source = self.backups[each.source] if each.source in saved else each.source
            steps.transfer(Code.COPY, source, each.state, nbytes=self._state_bytes[each.state])
        yield from self._flush()
        yield "TRY(submit(e, true));"
        if any(cut.bounds for split in program.cases for cut in split.outputs):
            yield from self._by_split(
                program.cases, lambda split: _part_calls("download_part", split.outputs)
            )
        for place, tree in enumerate(_numbers_in(signature.result), len(signature.outputs)):
            value = scope.real(tree.size) if tree.kind == "real" else scope.size(tree.size)
            value = f"compare({value}, 0) != 0" if tree.kind == "truth" else value
            yield f"e->results[{place}].number.{_NUMBERS[tree.kind][1]} = {value};"
        yield "return check_defined(e);"
