"""What an artifact says about itself. docs/reference/artifact-format.md describes the stored form."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from types import EllipsisType
from typing import TYPE_CHECKING, ClassVar, Final, Literal, TypeAlias, TypeVar

from xpuc.format.schema import Constant, Int, tagged_union
from xpuc.format.sizes import DEVICE_LANES, Number, Size, evaluate, format_size, symbols_in
from xpuc.targets.matrices import MatrixShape
from xpuc.targets.profiles import Family, Feature, Flavour

FORMAT_VERSION = 2

_Extent = TypeVar("_Extent", bound=Size)

VariantFeature: TypeAlias = Literal[Feature, "weight-parts", "splits"]
"""A scalar type that it needs of a device, or one of `READER_FEATURES`."""
WEIGHT_PARTS: Final = "weight-parts"
"""Some buffer holds a `Part`."""
SPLITS: Final = "splits"
"""Some program has a `Split`."""
READER_FEATURES = frozenset([WEIGHT_PARTS, SPLITS])
"""They ask nothing of a device, and make a reader that does not know them skip the variant."""

MAIN = "main"
"""The name of the entry point that a module's `forward` becomes."""

PREFILL, DECODE = "prefill", "decode"
"""The entry points of a language model, for several tokens and for one."""

STEP, GRADIENTS, UPDATE, EVALUATE = "step", "gradients", "update", "evaluate"
"""The entry points of a training artifact. It has either the first, or the two halves that follow."""

LEARNING_RATE, HYPERPARAMETERS = "lr", "hyperparameters"
"""The last arguments of `STEP` and of `UPDATE`: a rate for each parameter group, and then, if `Training` has
`hyperparameters`, a row for each: by group, and by name within it. A row is the value, and 1 minus it."""

LOSS_SCALE = "xpuc:loss_scale"
"""The state that holds the factor of the loss, where training is in fp16."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    """As NumPy and PyTorch both spell it: `float32`, `bfloat16`, `int64`, `bool`."""
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Symbol:
    """A dimension that a call sets, within inclusive bounds."""

    name: str
    lower: Int
    upper: int | None

    def __str__(self) -> str:
        if self.upper is None:
            return f"{self.name} >= {self.lower}"
        return f"{self.lower} <= {self.name} <= {self.upper}"


@dataclass(frozen=True)
class Check:
    """A condition on a call's symbols, which the host tests. A signature's come before any instruction."""

    op: ClassVar[str] = "check"
    left: Size
    relation: Literal["==", "!=", "<", "<="]
    right: Size
    message: str


@dataclass(frozen=True)
class Tree:
    """How flat tensors nest in a model's arguments or result."""

    kind: Literal["tensor", "constant", "size", "real", "truth", "tuple", "list", "dict"]
    index: Int = 0
    """Of a tensor: its place in the signature's inputs or outputs."""
    value: Constant = None
    """Of a constant, which export fixed."""
    size: Number = 0
    """Of a result that follows from the symbols: an int, or for `real` a float and for `truth` a bool."""
    children: "tuple[Tree, ...]" = ()
    keys: tuple[str | int, ...] = ()
    """Of a dict: one for each child."""


@dataclass(frozen=True)
class Layout:
    """How an input must lie in memory, because the model's result depends on that."""

    input: Int
    strides: tuple[Size, ...]
    """In elements."""
    offset: Int | None = None
    """Of its first element in its storage, if that matters too."""


@dataclass(frozen=True)
class Signature:
    """What an entry point takes and gives, the same for every variant."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arguments: Tree
    """A dict from the parameters' names, in the order that positional arguments take."""
    result: Tree
    mutations: tuple[tuple[Int, Int], ...] = ()
    """Pairs of an input that the model writes and the output that holds its new value."""
    symbols: tuple[Symbol, ...] = ()
    checks: tuple[Check, ...] = ()
    layouts: tuple[Layout, ...] = ()
    data_symbols: tuple[Symbol, ...] = ()
    """Those that the program sets and that the outputs' shapes or the result name. Inputs set `symbols`."""

    @cached_property
    def is_flat(self) -> bool:
        """Whether the arguments are just the inputs, in their order."""
        return all(tree == Tree("tensor", place) for place, tree in enumerate(self.arguments.children))

    def __repr__(self) -> str:
        """Such as `(x: float32[batch, 3], scale=2) -> float32[batch] where 1 <= batch <= 8`."""
        parameters = [
            f"{name}{'=' if tree.kind == 'constant' else ': '}{_format_tree(tree, self.inputs)}"
            for name, tree in zip(self.arguments.keys, self.arguments.children, strict=True)
        ]
        text = f"({', '.join(parameters)}) -> {_format_tree(self.result, self.outputs)}"
        extents = {name for spec in self.outputs for extent in spec.shape for name in symbols_in(extent)}
        bounds = [*map(str, self.symbols)]
        bounds += (f"{each} by the data" for each in self.data_symbols if each.name in extents)
        return f"{text} where {', '.join(bounds)}" if bounds else text


def _format_tree(tree: Tree, tensors: Sequence[TensorSpec]) -> str:
    if tree.kind == "tensor":
        spec = tensors[tree.index]
        return f"{spec.dtype}[{', '.join(map(format_size, spec.shape))}]"
    if tree.kind == "constant":
        return repr(tree.value)
    if tree.kind == "size":
        return format_size(tree.size)
    if tree.kind in ("real", "truth"):
        return "float" if tree.kind == "real" else "bool"
    items = [_format_tree(child, tensors) for child in tree.children]
    if tree.kind == "dict":
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(tree.keys, items, strict=True)) + "}"
    if tree.kind == "list":
        return f"[{', '.join(items)}]"
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


@dataclass(frozen=True)
class Quantization:
    """A weight's elements are signed codes, each times the scale of its group."""

    bits: Literal[4, 8]
    axis: Int
    """Groups lie along it, and so do the two 4-bit codes of a byte, the first in the low half."""
    group: Int
    shape: tuple[Int, ...]
    """The weight's shape in the model."""
    scales: str
    """The name of the weight that holds them."""
    dtype: Literal["float16", "float32"]
    """The type whose range the elements must fit, since kernels convert them to it."""


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or tensor constant, as it is stored."""

    name: str
    dtype: str
    shape: tuple[Int, ...]
    model_dtype: str
    """Its dtype in the model, which differs from `dtype` where `precision` narrowed it."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    persistent: bool = True
    """Whether the model's `state_dict()` lists it. If not, it always travels in the artifact."""
    mutable: bool = False
    """Whether it is state: a value that calls update on the device."""
    quantization: Quantization | None = None
    """If set, `dtype` and `shape` are those of its codes."""
    digest: str | None = None
    """If set, the programs hold only for the value that has this SHA-256."""


@dataclass(frozen=True)
class Part:
    """The elements of a stored weight from `start` up to `stop` along one axis."""

    axis: Int
    start: Int
    stop: Int


@dataclass(frozen=True)
class Buffer:
    """One device allocation.

    A `weight` holds the stored weight `name`. A `derived` buffer is computed from weights by the init
    program. An `arena` holds one temporary after another, inputs and outputs among them. The `fault` buffer
    is one int32, zero until a kernel meets a bad index.
    """

    kind: Literal["weight", "derived", "arena", "fault"]
    nbytes: Size
    name: str = ""
    part: Part | None = None
    """Set if it holds only so much of its weight, which is too large for one allocation."""

    @property
    def index(self) -> tuple[slice, ...] | EllipsisType:
        """What it holds of its weight, as an index of NumPy's."""
        return (*[slice(None)] * self.part.axis, slice(self.part.start, self.part.stop)) if self.part else ...

    def held(self, weight: Weight) -> Weight:
        """Its weight, with the shape of what it holds."""
        if not (part := self.part):
            return weight
        shape = (*weight.shape[: part.axis], part.stop - part.start, *weight.shape[part.axis + 1 :])
        return replace(weight, shape=shape)


@dataclass(frozen=True)
class Native:
    """A kernel as Intel's offline compiler built it for one chip."""

    member: str
    """The archive member that holds its binary, which several kernels may share."""
    entry: str
    chip: str
    """As that compiler names it: `acm-g10`."""
    simd_width: Int
    local_memory: Int
    spill_bytes: Int
    """For each hardware thread."""


@dataclass(frozen=True)
class Kernel:
    module: str
    """The archive member that holds its SPIR-V."""
    entry: str
    group_size: Int
    """Work-items along x; groups are one-dimensional."""
    local_memory: Int
    schedule: str
    """For people: the schedule and its tile sizes."""
    subgroup_size: Int | None = None
    """Set if it relies on full sub-groups of this size."""
    native: Native | None = None

    def members(self) -> tuple[str, ...]:
        return (self.module, self.native.member) if self.native else (self.module,)


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. `kernel` and `buffers` are indices into the variant's lists."""

    op: ClassVar[str] = "launch"
    kernel: Int
    buffers: tuple[Int, ...]
    scalars: tuple[Size, ...]
    """The int32 arguments, which follow the buffers. The last is 0, or the first group of a slice along x."""
    groups: tuple[Size, Size, Size]
    """A launch with no groups is skipped; its barrier is not."""
    barrier: bool
    """Whether every earlier launch must finish first."""
    operators: tuple[str, ...] = ()
    """For people: the PyTorch operators that went into it."""
    work: Size = 0
    """Roughly how long it takes, in multiply-adds."""
    flops: Size = 0
    """For people: the floating-point operations that the model asks of it."""
    nbytes: Size = 0
    """For people: what it must read and write of its buffers, counting each element once."""
    sources: tuple[str, ...] = ()
    """For people: the lines of the model that went into it, such as `model.py:41 in Head.forward`."""
    writes: tuple[tuple[Int, Size], ...] = ()
    """The buffer of each of its results, and the bytes that the result needs there.

    A launch that lists none may write all the `nbytes` of each of its buffers."""
    iterations: Size = 0
    """Of a shader: the most that a work-item's loops take in all, with one for leaving each."""

    def sizes(self) -> tuple[Size, ...]:
        scalars = (scalar for scalar in self.scalars if scalar != DEVICE_LANES)
        written = (nbytes for _, nbytes in self.writes)
        return (*scalars, *self.groups, *written, self.work, self.flops, self.nbytes, self.iterations)


@dataclass(frozen=True)
class Copy:
    """From the start of one buffer to that of another. It waits for all before it, and all after it wait."""

    op: ClassVar[str] = "copy"
    source: Int
    destination: Int
    nbytes: Size

    @property
    def buffers(self) -> tuple[int, ...]:
        return self.source, self.destination

    def sizes(self) -> tuple[Size, ...]:
        return (self.nbytes,)


@dataclass(frozen=True)
class Read:
    """Waits for all before it, and sets a symbol to a buffer's first element.

    A bool gives 0 or 1. A float of any width gives a float64.
    """

    op: ClassVar[str] = "read"
    symbol: str
    buffer: Int
    dtype: str

    @property
    def buffers(self) -> tuple[int, ...]:
        return (self.buffer,)


@dataclass(frozen=True)
class Let:
    """Sets a symbol, which may have been set before."""

    op: ClassVar[str] = "let"
    symbol: str
    value: Number


@dataclass(frozen=True)
class If:
    op: ClassVar[str] = "if"
    condition: Size
    """It holds when it is not 0."""
    then: "tuple[Instruction, ...]"
    otherwise: "tuple[Instruction, ...]" = ()


@dataclass(frozen=True)
class While:
    op: ClassVar[str] = "while"
    condition: Size
    """Tested before each iteration. It holds when it is not 0."""
    body: "tuple[Instruction, ...]"


if TYPE_CHECKING:
    Instruction: TypeAlias = Launch | Copy | Read | Let | Check | If | While
else:
    Instruction = tagged_union("Instruction", Launch, Copy, Read, Let, Check, If, While)


def walk(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """All of them in the order of the text, the nested ones too."""
    for each in instructions:
        yield each
        if isinstance(each, If):
            yield from walk(each.then + each.otherwise)
        elif isinstance(each, While):
            yield from walk(each.body)


@dataclass(frozen=True)
class Trial:
    """A kernel with another tile, for `xpuc tune` to time. It takes the same arguments."""

    instead_of: str
    """That kernel's module."""
    problem: str
    tile: str
    kernel: Kernel
    groups: tuple[Size, Size, Size]


@dataclass(frozen=True)
class Update:
    """After the last launch, the state in buffer `state` takes its new value from buffer `source`."""

    state: Int
    source: Int


@dataclass(frozen=True)
class Cut:
    """Where an input or an output lies: a part in each buffer, dense and row-major."""

    buffers: tuple[Int, ...]
    axis: Int = 0
    bounds: tuple[Int, ...] = ()
    """Where each part starts along the axis, and where the last one ends. A whole tensor has none."""

    def shapes(self, whole: tuple[_Extent, ...]) -> list[tuple[_Extent | int, ...]]:
        """Of the parts."""
        before, after = whole[: self.axis], whole[self.axis + 1 :]
        return [(*before, stop - start, *after) for start, stop in pairwise(self.bounds)] or [whole]


@dataclass(frozen=True)
class Split:
    """Where the signature's tensors lie in a call for which `condition` is not 0."""

    condition: Size
    inputs: tuple[Cut, ...]
    outputs: tuple[Cut, ...]

    @cached_property
    def input_buffers(self) -> tuple[int, ...]:
        return tuple(index for cut in self.inputs for index in cut.buffers)

    @cached_property
    def output_buffers(self) -> tuple[int, ...]:
        return tuple(index for cut in self.outputs for index in cut.buffers)

    @cached_property
    def has_parts(self) -> bool:
        return any(cut.bounds for cut in self.inputs + self.outputs)


@dataclass(frozen=True)
class Program:
    """The instructions of one entry point, or of `init`, which has only launches."""

    instructions: tuple[Instruction, ...]
    inputs: tuple[Int, ...] = ()
    """The buffer of each input of the signature. Inputs and outputs are dense and row-major."""
    outputs: tuple[Int, ...] = ()
    updates: tuple[Update, ...] = ()
    faults: tuple[str, ...] = ()
    """A value n in the fault buffer raises `faults[n - 1]`."""
    splits: tuple[Split, ...] = ()
    """If it has any, the first that holds stands for `inputs` and `outputs`. The last always holds."""

    @cached_property
    def cases(self) -> tuple[Split, ...]:
        """Its `splits`, or else the one that says what `inputs` and `outputs` do."""
        inputs, outputs = (tuple(Cut((index,)) for index in each) for each in (self.inputs, self.outputs))
        return self.splits or (Split(1, inputs, outputs),)

    def split_at(self, symbols: Mapping[str, int]) -> Split:
        return next(each for each in self.cases if evaluate(each.condition, symbols))

    def at(self, symbols: Mapping[str, int]) -> "Program":
        """The form that a call takes, if it has a second one for larger calls, and else itself."""
        match self.instructions:
            case (If(condition, then, otherwise),) if (
                self.splits[1:] and condition == self.splits[0].condition
            ):
                split = self.split_at(symbols)
                side = then if split is self.splits[0] else otherwise
                return replace(self, instructions=side, splits=(replace(split, condition=1),))
        return self

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        """In the order of the text, the nested ones too."""
        return tuple(each for each in walk(self.instructions) if isinstance(each, Launch))

    @cached_property
    def is_straight(self) -> bool:
        """Whether it has only launches, so that the inputs' shapes decide all that a call does."""
        return all(isinstance(each, Launch) for each in self.instructions)

    def map_launches(self, change: Callable[[Launch], Launch]) -> "Program":
        def visit(each: Instruction) -> Instruction:
            if isinstance(each, If):
                return If(each.condition, tuple(map(visit, each.then)), tuple(map(visit, each.otherwise)))
            if isinstance(each, While):
                return While(each.condition, tuple(map(visit, each.body)))
            return change(each) if isinstance(each, Launch) else each

        return replace(self, instructions=tuple(map(visit, self.instructions)))

    def named_buffers(self) -> set[int]:
        users = (each for each in walk(self.instructions) if isinstance(each, Launch | Copy | Read))
        used = (index for each in users for index in each.buffers)
        updated = (index for update in self.updates for index in (update.state, update.source))
        ends = (index for each in self.cases for index in each.input_buffers + each.output_buffers)
        return {*ends, *used, *updated}


@dataclass(frozen=True)
class Probe:
    """The known-answer test of a matrix unit. It has its own buffers, and its kernels are the variant's.

    It multiplies an input by a weight, which `init` packs. A plain kernel also widens the input.
    """

    dtype: Literal["float16", "bfloat16"]
    rows: Int
    columns: Int
    depth: Int
    buffers: tuple[Buffer, ...]
    init: Program
    program: Program

    @property
    def weight(self) -> Weight:
        return Weight("right", self.dtype, (self.depth, self.columns), self.dtype)

    @property
    def signature(self) -> Signature:
        left = TensorSpec("left", self.dtype, (self.rows, self.depth))
        product = TensorSpec("product", "float32", (self.rows, self.columns))
        return Signature(
            inputs=(left,),
            outputs=(product, TensorSpec("widened", "float32", left.shape)),
            arguments=Tree("dict", children=(Tree("tensor"),), keys=("left",)),
            result=Tree("tuple", children=(Tree("tensor", 0), Tree("tensor", 1))),
        )


Fp64Treatment: TypeAlias = Literal["native", "emulated", "demoted"]


@dataclass(frozen=True)
class Fp64Site:
    """For people: a line of the model that asks for float64, and what became of it."""

    source: str
    operators: tuple[str, ...]
    treatment: Fp64Treatment


@dataclass(frozen=True)
class Variant:
    """The model compiled for one target. It states its own needs, so it outlives changes to the profiles."""

    target: str
    flavour: Flavour
    family: Family
    features: tuple[VariantFeature, ...]
    subgroup_size: Int | None
    matrix: MatrixShape | None
    kernels: tuple[Kernel, ...]
    buffers: tuple[Buffer, ...]
    init: Program
    """Runs once, at load. A buffer that no entry point names is freed after its last use here."""
    programs: dict[str, Program]
    """One for each entry point."""
    notes: tuple[str, ...] = ()
    """For people: what the compiler had to leave out."""
    probes: tuple[Probe, ...] = ()
    """One for each type that it multiplies on Intel's matrix unit."""
    fp64_sites: tuple[Fp64Site, ...] = ()
    emulation_percent: Int = 0
    """For people: an estimate of how much of a call's time goes into emulating float64."""
    trials: tuple[Trial, ...] = ()

    @property
    def every_kernel(self) -> tuple[Kernel, ...]:
        return (*self.kernels, *(trial.kernel for trial in self.trials))

    def entry_buffers(self) -> set[int]:
        """The buffers that entry points name. The others are freed as `init` goes."""
        return {index for program in self.programs.values() for index in program.named_buffers()}


@dataclass(frozen=True)
class Manifest:
    tools: dict[str, str]
    """The versions of xpuc, torch and torch-mlir that made it."""
    options: dict[str, Constant]
    """The arguments of `compile` that shaped it."""
    signatures: dict[str, Signature]
    """One for each entry point."""
    weights: tuple[Weight, ...]
    variants: tuple[Variant, ...]
    weights_digest: str = ""
    """Of the external weights, if it was saved with them. Their file carries the same."""
    zeros: tuple[str, ...] = ()
    """The weights that its file leaves out because all their bytes are zero, as an empty KV cache's are."""
    main: str = MAIN
    """The entry point that calling the model runs."""
    adapter: str = ""
    """The name of the adapter that was merged into its weights when it was compiled."""
    saved_names: tuple[tuple[str, str], ...] = ()
    """Pairs of a weight's name, and the other one that `save_pretrained` gives it."""
    base_prefix: str = ""
    """What the model's class, or a class with a head, has before the names of the base model's weights."""
    format_version: Int = field(default=FORMAT_VERSION, compare=False)
    """For people: that of the file that it was read from. Saving writes the present one."""
