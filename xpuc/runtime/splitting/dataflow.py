"""Which launch of a straight program feeds which. A buffer holds one tensor after another."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from xpuc.format.debug import LaunchResult
from xpuc.format.manifest import Launch, Program, Variant
from xpuc.format.sizes import Size


@dataclass(eq=False)
class Task:
    """Launches that make sense only together, as the kernels for each range of a GEMM's rows do."""

    launches: list[int] = field(default_factory=list)
    """Their places in the program. An input's task has none."""
    operands: dict[int, "Tensor"] = field(default_factory=dict)
    """By buffer, and so are the results."""
    results: dict[int, "Tensor"] = field(default_factory=dict)
    states: set[str] = field(default_factory=set)
    """The names of those that it reads or writes."""
    writes_state: bool = False


@dataclass(eq=False)
class Tensor:
    buffer: int
    task: Task
    overwrites: "Tensor | None"
    """What it was made from in place."""
    sizes: dict[Size, None] = field(default_factory=dict)
    """Its bytes are the largest of these."""
    names: tuple[Hashable, ...] = ()
    """A tensor of this entry point that shares one has the same contents, in whichever variant.

    One that is overwritten in place has none, and neither has an input or what is made of it in place.
    """

    @property
    def nbytes(self) -> Size:
        return ("max", *self.sizes) if len(self.sizes) > 1 else next(iter(self.sizes))

    @property
    def oldest(self) -> "Tensor":
        return self.overwrites.oldest if self.overwrites else self


class Dataflow:
    def __init__(
        self,
        variant: Variant,
        program: Program,
        states: set[str],
        described: Sequence[Sequence[LaunchResult]] = (),
    ) -> None:
        """`described` is the program's debug information, which has the names that other variants know."""
        self._variant, self._states, self.program = variant, states, program
        self.tasks: list[Task] = []
        self.last = {index: Tensor(index, Task(), None) for index in program.inputs}
        """By buffer, what it holds in the end."""
        for place, launch in enumerate(program.launches):
            results = described[place] if place < len(described) else ()
            buffers = (index for index, _ in launch.writes)
            self._add(place, launch, {i: each.value for i, each in zip(buffers, results, strict=False)})

    def named(self) -> dict[Hashable, Tensor]:
        tensors = (tensor for task in self.tasks for tensor in task.results.values())
        return {name: tensor for tensor in tensors for name in tensor.names}

    def buffers_of(self, task: Task) -> Iterator[int]:
        return (index for place in task.launches for index in self.program.launches[place].buffers)

    def _add(self, place: int, launch: Launch, values: dict[int, str]) -> None:
        buffers = self._variant.buffers
        if not self.tasks or self.tasks[-1].results.keys().isdisjoint(dict(launch.writes)):
            self.tasks.append(Task())
        task = self.tasks[-1]
        task.launches.append(place)
        task.states.update(buffers[i].name for i in launch.buffers if buffers[i].name in self._states)

        read = Counter(launch.buffers) - Counter(index for index, _ in launch.writes)
        task.operands.update({i: self.last[i] for i in read if i in self.last and i not in task.results})
        for index, nbytes in launch.writes:
            if buffers[index].kind == "weight":
                task.writes_state = True
                continue
            if index not in task.results:
                if old := task.operands.get(index):
                    old.names = ()
                self.last[index] = task.results[index] = Tensor(index, task, old)
            tensor = task.results[index]
            tensor.sizes[nbytes] = None
            if tensor.oldest.task.launches:
                tensor.names = ((self._variant.target, place, index), *filter(None, [values.get(index)]))
