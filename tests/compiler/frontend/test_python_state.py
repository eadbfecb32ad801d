"""Python state, draws and clocks: refused where a result depends on them, and never left changed."""

import contextvars
import dataclasses
import datetime
import functools
import gc
import itertools
import multiprocessing
import os
import random
import secrets
import sys
import time
import uuid
import warnings
from collections import defaultdict, deque
from random import gauss
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from tests.compiler.frontend.compiled import assert_imports, import_model, load_imported
from xpuc.compiler.frontend import Source, import_entries
from xpuc.compiler.frontend.eager.comparison import saved
from xpuc.compiler.frontend.eager.value_numbering import ValueNumbering

X = torch.ones(1, 4)
LINE = r"at test_python_state.py:\d+"
CALLS, TABLES = 0, {}
COUNT = contextvars.ContextVar("count", default=0)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


class Keeper(nn.Module):
    shared = 0

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.count, self.past, self.seen = 0, None, []
        self.hidden, self.helper = torch.zeros(1, 4), SimpleNamespace(keys=[[]])
        self.is_first, self.scale, self.array, self.tally = True, 1.0, np.zeros(2), defaultdict(int)
        self.slotted, self.advance, self.numbers, self.keys = Slotted(), counter(), itertools.count(), set()
        self.line = deque([torch.zeros(1, 4)] * 9, maxlen=9)
        self.python, self.legacy, self.numpy = (
            random.Random(0),
            np.random.RandomState(0),
            np.random.default_rng(0),
        )
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("empty", None)
        self.register_buffer("a", torch.zeros(1, 4))
        self.register_buffer("b", torch.ones(1, 4))
        self.register_buffer("cache", torch.zeros(3, 4))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)

    def decode(self, x):
        return self.step(self, x)


def counts(self, x):
    self.cache[self.count] = x[0]
    self.count += 1
    return self.cache.sum(0)


def grows(self, x):
    self.past = x if self.past is None else torch.cat([self.past, x])
    return self.past.float().mean(0)


def recurs(self, x):
    self.hidden = self.hidden / 2 + x
    return self.hidden


def appends(self, x):
    self.seen.append(x)
    return sum(self.seen)


def appends_in_a_helper(self, x):
    self.helper.keys[0].append(x)
    return torch.cat(self.helper.keys[0])


def starts_late(self, x):
    self.last = x + getattr(self, "last", 0)
    return self.last


def fills_a_buffer(self, x):
    self.empty = x if self.empty is None else self.empty + x
    return self.empty


def grows_a_buffer(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum(0)


def warms_up(self, x):
    self.count += 1
    return x if self.count < 5000 else x * 2


def echoes(self, x):
    self.seen.append(x)
    return x + self.seen[-4] if len(self.seen) >= 4 else x


def on_one_call(self, x):
    self.count += 1
    return x * 2 if self.count % 977 == 976 else x


def by_way_of_another(self, x):
    y = x * self.scale
    self.count += 1
    if self.count > 1000:
        self.scale = 0.5
    return y


def only_at_first(self, x):
    if self.is_first:
        self.is_first = False
        self.a.copy_(x)
    return x - self.a


def draws_a_table(self, x):
    self.past = torch.randn(4) if self.past is None else self.past
    return x + self.past


def in_an_array(self, x):
    self.array[1] += 1e-9
    return x * round(self.array[1])


def in_a_dict(self, x):
    self.tally["calls"] += 1
    return x * (self.tally["calls"] // 1000)


def in_a_set(self, x):
    self.keys.add(len(self.keys))
    return x if 500 in self.keys else -x


def in_slots(self, x):
    self.slotted.count += 1
    return x + self.slotted.count // 1000


def in_a_long_queue(self, x):
    oldest = self.line[0]
    self.line.append(x)
    return x + oldest


def ties_buffers(self, x):
    self.a.add_(x)
    y = self.b * 1
    self.b = self.a
    return y


@pytest.mark.parametrize(
    ("step", "x", "name"),
    [
        (warms_up, X, "count"),
        (echoes, X, "seen"),
        (counts, X, "count"),
        (grows, X, "past"),
        (grows, torch.tensor([[7]]), "past"),
        (recurs, X * 0, "hidden"),
        (appends, X, "seen"),
        (appends_in_a_helper, X, "helper.keys"),
        (starts_late, X, "last"),
        (fills_a_buffer, X, "empty"),
        (grows_a_buffer, X, "a"),
        (on_one_call, X, "count"),
        (by_way_of_another, X, "count"),
        (only_at_first, X, "is_first"),
        (draws_a_table, X, "past"),
        (in_an_array, X, "array"),
        (in_a_dict, X, "tally"),
        (in_a_set, X, "keys"),
        (in_slots, X, "slotted.count"),
        (in_a_long_queue, X, "line"),
        (ties_buffers, X, "b"),
    ],
)
def test_state_outside_buffers_is_refused(step, x, name):
    model = nn.Sequential(Keeper(step))
    with pytest.raises(xpuc.XpucError, match=rf"(?s)changes 0\.{name} in a call.*{LINE}.*register_buffer"):
        import_model(model, (x,))
    torch.testing.assert_close(seeded(model, x), seeded(Keeper(step), x))


def test_what_the_collector_calls_is_not_watched_as_the_model():
    tracers = set()
    gc.callbacks.append(note := lambda *_: tracers.add(sys.gettrace()))
    try:
        import_model(Keeper(lambda self, x: (gc.collect(0), x + 1)[1]), (X,))
        gc.collect(0)
    finally:
        gc.callbacks.remove(note)
    assert tracers == {sys.gettrace()}


def seeded(model, x):
    torch.manual_seed(0)
    return model(x)


def in_a_global(self, x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 100)


def in_the_class(self, x):
    type(self).shared += 1
    return x * min(self.shared // 100, 1)


def in_a_default(self, x, memory=[0]):  # noqa: B006
    memory[0] += 1
    return x * (memory[0] // 100)


@functools.cache
def singleton():
    return [0]


def in_a_cached_object(self, x):
    singleton()[0] += 1
    return x * (singleton()[0] // 100)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (in_a_global, "CALLS"),
        (in_the_class, "Keeper.shared"),
        (in_a_cached_object, "singleton"),
        (in_a_default, "a default argument of in_a_default"),
        (lambda self, x: x * (self.advance() // 100), "count"),
        (lambda self, x: x * (next(self.numbers) // 100), "numbers"),
    ],
)
def test_state_outside_the_module_is_refused(step, name):
    model = Keeper(step)
    with pytest.raises(xpuc.XpucError, match=f"changes {name} in a call.*{LINE}"):
        import_model(model, (X,))
    assert (CALLS, Keeper.shared, in_a_default.__defaults__, model.advance()) == (0, 0, ([0],), 1)


def shuffles(self, x):
    order = [0, 1]
    random.shuffle(order)
    return x[:, order]


def imports_its_generator(self, x):
    from numpy.random import rand

    return x * (rand() < 1e-9)


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: -x if random.random() < 1e-9 else x,
        lambda self, x: x + gauss(0, 1e-30),
        lambda self, x: x + torch.from_numpy(np.random.standard_normal(4)),
        lambda self, x: x.roll(np.random.randint(2), 1),
        lambda self, x: x * self.python.choice([1] * 999 + [2]),
        lambda self, x: x * (self.legacy.rand() < 1e-9),
        lambda self, x: x * torch.tensor(self.numpy.binomial(1, 1e-9, 4)),
        lambda self, x: x * (random.Random().random() < 1e-9),
        lambda self, x: x * (random.SystemRandom().random() < 1e-9),
        lambda self, x: x * (np.random.default_rng().random() < 1e-9),
        lambda self, x: x * (np.random.RandomState().rand() < 1e-9),
        lambda self, x: x * np.random.Generator(np.random.PCG64()).binomial(1, 1e-9),
        lambda self, x: x * (time.time() > 0),
        lambda self, x: x * (-time.time() + time.time() < 0.5),
        lambda self, x: x * datetime.datetime.now().year,
        lambda self, x: x * (os.urandom(1)[0] == 0),
        lambda self, x: x * (secrets.randbelow(10**9) == 0),
        lambda self, x: x * (uuid.uuid4().int == 0),
        shuffles,
        imports_its_generator,
    ],
)
def test_draws_and_clocks_are_refused(step):
    model, states = Keeper(step), generator_states()
    with pytest.raises(xpuc.XpucError, match=f"depends on .*{LINE}.*another value in each call"):
        import_model(model, (X,))
    assert generator_states() == states and model.numpy.random() == np.random.default_rng(0).random()


def generator_states():
    return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()


def test_seeding_within_a_call_is_refused():
    model = Keeper(lambda self, x: (torch.manual_seed(1), x + torch.randn(4))[1])
    with pytest.raises(xpuc.XpucError, match=f"seeds a generator before it draws {LINE}"):
        import_model(model, (X,))


@pytest.mark.parametrize("rewind", [lambda g, _: g.manual_seed(1), torch.Generator.set_state])
def test_so_is_seeding_a_generator_that_already_has_that_seed(rewind):
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    model = Keeper(lambda self, x: x + torch.randn(4, generator=rewind(generator, state)))
    with pytest.raises(xpuc.XpucError, match=f"seeds a generator before it draws {LINE}"):
        import_model(model, (X,))
    assert torch.equal(generator.get_state(), state)


def test_it_is_refused_in_an_entry_point_too():
    model = Keeper(counts)
    with pytest.raises(xpuc.XpucError, match="Keeper changes count in a call"):
        xpuc.compile(model, entries={"decode": xpuc.Entry((X,))}, targets=["cpu"])
    assert model.count == 0


def test_a_dynamic_size_may_be_kept_only_for_a_table():
    def divides_by_the_longest(self, x):
        self.count = max(self.count, x.shape[0])
        return x / self.count

    def extends_a_table(self, x):
        if x.shape[0] > self.count:
            self.count, self.past = x.shape[0], torch.arange(x.shape[0]).cos()
        return x * self.past[: x.shape[0]]

    example, shapes = (torch.randn(4),), ({0: torch.export.Dim.AUTO},)
    with pytest.raises(xpuc.XpucError, match=f"changes count in a call.*{LINE}"):
        xpuc.compile(Keeper(divides_by_the_longest), example, dynamic_shapes=shapes)
    model = Keeper(extends_a_table)
    with load_imported(import_entries({"main": Source(model, example, None, shapes)})) as compiled:
        for x in map(torch.randn, (3, 7, 5)):
            torch.testing.assert_close(compiled(x), model(x))


def test_a_tensor_outside_the_buffers_is_kept_if_it_is_written_in_place():
    calls, generator = torch.zeros(()), torch.Generator()
    model = Keeper(lambda self, x: (x * calls.add_(1), torch.rand(4, generator=generator)))
    with load_imported(import_model(model, (X,))) as compiled:
        assert [compiled(X)[0].mean() for _ in range(3)] == [1, 2, 3]
    assert calls == 0 and torch.equal(generator.get_state(), torch.Generator().get_state())


def test_what_one_entry_point_leaves_for_another_is_refused():
    class Pair(nn.Module):
        memory = 0

        def encode(self, x):
            self.memory = x * 2
            return x + 1

        def decode(self, x):
            return x + self.memory

    with pytest.raises(xpuc.XpucError, match=f"Pair changes memory in a call.*{LINE} in decode"):
        xpuc.compile(Pair(), entries={"decode": xpuc.Entry((X,)), "encode": xpuc.Entry((X,))})


@functools.lru_cache
def ramp(length):
    return torch.arange(length) / length


def test_harmless_habits_compile():
    def step(self, x):
        start = time.perf_counter()
        if self.is_first:
            self.is_first = False
            warnings.warn("once", stacklevel=1)
            self.b.copy_(torch.arange(4.0))
        if "scale" not in TABLES:
            TABLES["scale"] = x.new_ones(4) * self.weight * 3
        self.count += 1
        if self.count % 100 == 0:
            print(f"call {self.count:5d} took {self.scale:.2f} s")
        self.tally["rows"] += len(x)
        self.array += 1
        self.hidden = 0.9 * self.hidden + x
        self.past = (x * TABLES["scale"]).softmax(-1)
        self.line.append(self.past)
        chance = random.uniform(0, 1)
        if (self.training and chance < 0.5) or np.random.random() < 0.0:
            return x
        noise = torch.from_numpy(np.random.default_rng(5).random(4, np.float32))
        self.scale = time.perf_counter() - start
        return self.past + ramp(4) + noise + self.b

    model, states = Keeper(step).eval(), generator_states()
    imported = import_model(model, (X,))
    assert generator_states() == states and not TABLES and model.is_first and not model.array.any()
    with load_imported(imported) as compiled, pytest.warns(match="once"):
        for x in torch.randn(3, 1, 4):
            torch.testing.assert_close(compiled(x), model(x))


def test_bookkeeping_that_feeds_no_result_compiles():
    def step(self, x):
        self.count += 1
        if self.count % 100 == 0:
            print(f"mean {x.mean().item():.2f}")
        self.seen.append(time.perf_counter())
        if len(self.seen) > 10:
            self.seen.pop(0)
        self.scale = sum(self.seen) / len(self.seen), np.mean(self.seen), max(self.seen)
        return x * 2

    with load_imported(import_model(Keeper(step), (X,))) as compiled:
        torch.testing.assert_close(compiled(X), X * 2)


def test_a_time_limit_is_met_however_long_tracing_takes():
    def step(self, x):
        start = time.monotonic()
        time.sleep(1.1 * torch.compiler.is_exporting())
        return x if time.monotonic() - start > 1 else x * 2

    with load_imported(import_model(Keeper(step), (X,))) as compiled:
        torch.testing.assert_close(compiled(X), X * 2)


def clips_now_and_then(self, x):
    self.count += 1
    return x / 2 if self.count % 100 == 0 and x.max().item() > 10 else x


def counts_in_a_list(self, x):
    self.seen.append(0)
    return x * 2 if len(self.seen) > 10 else x


def counts_in_the_context(self, x):
    COUNT.set(COUNT.get() + 1)
    return x * (1 + COUNT.get() // 5)


def counts_in_shared_memory(self, x):
    self.tally.value += 1
    return x * (1 + self.tally.value // 5)


@pytest.mark.parametrize(
    "step", [clips_now_and_then, counts_in_a_list, counts_in_the_context, counts_in_shared_memory]
)
def test_bookkeeping_that_feeds_a_late_result_is_refused(step):
    model = Keeper(step)
    model.tally = multiprocessing.Value("i", 0)
    with pytest.raises(xpuc.XpucError, match=f"a later one depends on that {LINE}"):
        import_model(model, (X,))
    assert (COUNT.get(), model.tally.value) == (0, 0)


def test_a_write_through_numpy_is_refused_and_one_beside_it_is_kept():
    def through_numpy(self, x):
        self.array += 1
        return x * (self.view > 5).all()

    model = Keeper(through_numpy)
    model.register_buffer("view", torch.from_numpy(model.array))
    with pytest.raises(xpuc.XpucError, match="writes to the tensor view through the NumPy array array"):
        import_model(model, (X,))
    model.step = lambda self, x: x * (self.view.add_(1) > 5).all()
    assert [weight.name for weight in import_model(model, (X,)).weights if weight.mutable] == ["view"]


def test_tables_and_records_are_no_state():
    def step(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(4.0)
        self.count += 1
        self.seen.append(x)
        self.cache[self.position + torch.arange(1)] = x * self.table
        self.position += 1
        return self.cache.sum(0)

    model = Keeper(step)
    eager = Keeper(step)
    with load_imported(import_model(model, (X,))) as compiled:
        for x in torch.randn(3, 1, 4):
            torch.testing.assert_close(compiled(x), eager(x))
    assert (model.count, model.seen, hasattr(model, "table")) == (0, [], False)


def assigns(self, x):
    self.a = self.a / 2 + x
    return self.a


def delays(self, x):
    oldest = self.b
    self.a, self.b = x, self.a
    return oldest


def makes_tables(self, x):
    if self.empty is None:
        self.empty, self.a = torch.arange(4.0), torch.ones(2, 4)
    return x * self.empty + self.a


def replaces_a_parameter(self, x):
    self.weight = nn.Parameter(self.weight + x[0])
    return self.weight * 2


@pytest.mark.parametrize("step", [assigns, delays, makes_tables, replaces_a_parameter])
@pytest.mark.parametrize("place", [lambda layer: layer, nn.Sequential], ids=["root", "submodule"])
def test_assigning_to_a_buffer(step, place):
    model, eager = place(Keeper(step)), Keeper(step)
    with load_imported(import_model(model, (X,))) as compiled:
        for x in torch.randn(4, 1, 4):
            torch.testing.assert_close(compiled(x.clone()), eager(x))
    torch.testing.assert_close(model(X), Keeper(step)(X))


def test_a_recurrent_layer_compiles_though_it_notes_its_weights():
    assert_imports(nn.RNN(4, 3), torch.randn(2, 1, 4))


class Averaging(Keeper):
    def forward(self, x):
        with torch.no_grad():
            self.a = self.a / 2 + x
        return x - self.a


def drops_its_state(self, x):
    y, new = x + self.a, self.a / 2 + x
    self.a = new
    return y


@pytest.mark.parametrize("layer", [Keeper(drops_its_state), Averaging(None)])
def test_a_program_that_has_lost_an_assignment_is_refused(layer):
    program = torch.export.export(nn.Sequential(layer), (X,))
    with pytest.raises(xpuc.XpucError, match=r"seems meant for the buffer '0\.a'"):
        xpuc.compile(program)


def test_a_program_may_lose_an_assignment_that_changes_nothing():
    class Moving(Keeper):
        def forward(self, x):
            self.b = self.b.to(x.device)
            return x * self.b

    program = torch.export.export(nn.Sequential(Moving(None)), (X,))
    assert not any(weight.mutable for weight in import_model(program, None).weights)


def in_eager(amount):
    return 0 if torch.compiler.is_compiling() else amount


def forgets_a_write(self, x):
    if not torch.compiler.is_compiling():
        self.a += x
    return x + 1


@pytest.mark.parametrize(
    ("step", "what"),
    [
        (lambda self, x: x * (2 if torch.compiler.is_exporting() else 3), "result 0, from test_python_state"),
        (lambda self, x: (x + 1, x * (type(x) is torch.Tensor)), "result 1"),
        (forgets_a_write, "the new value of a"),
        (lambda self, x: torch.cat([x + in_eager(1), torch.full((9, 4), -1e9)]), "result 0"),
        (lambda self, x: x.repeat(1, 2**20 + 1).index_fill(1, torch.tensor(5), 1 + in_eager(1)), "result 0"),
        (lambda self, x: torch.zeros(2**22 + 9).index_fill(0, torch.tensor(5), in_eager(1)), "result 0"),
        (lambda self, x: x.half().argmax(-1) + in_eager(7), "result 0"),
        (lambda self, x: (x.cumsum(1).half() * (1 - in_eager(2))).argmax(-1), "result 0"),
        (lambda self, x: x.bfloat16() * (1 + in_eager(0.1)), "result 0"),
        (lambda self, x: x / 0 * (1 - in_eager(2)), "result 0"),
    ],
)
def test_a_graph_that_differs_from_eager_is_refused(step, what):
    with pytest.raises(xpuc.XpucError, match=f"differs from PyTorch on the example, in {what}"):
        import_model(Keeper(step), (X,))


@pytest.mark.parametrize(("dtype", "is_sparse"), [(torch.float16, True), (torch.uint32, False)])
def test_the_comparison_keeps_no_copy_of_a_layers_empty_kv_cache(dtype, is_sparse):
    """Each entry point has its own until it is compared, so those of all layers add up."""
    cache = torch.zeros(2, 1024, 64).index_fill(1, torch.arange(4), 3).to(dtype)
    values = saved(cache, ValueNumbering()).values
    assert values.is_sparse == is_sparse and torch.equal(values.to_dense(), cache.flatten())


def test_the_comparison_raises_no_false_alarm():
    def step(self, x):
        half = x.bfloat16()
        third = half / 3 if torch.compiler.is_exporting() else half * 0.333
        unwritten = torch.empty(4), torch.empty_permuted((30, 40), (1, 0)), x.new_empty_strided((9,), (2,))
        return nn.functional.dropout(x), (x - x) / 0, x / 0, third, unwritten, x.argmax()

    assert len(import_model(Keeper(step), (torch.randn(1, 4),)).signatures["main"].outputs) == 8


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_another_way_to_attend_only_rounds_differently(dtype):
    weights = (torch.randn(8, 64, 64) / 8).to(dtype)

    def step(self, x):
        for weight in weights:
            h = nn.functional.layer_norm(x, (64,)) @ weight
            if torch.compiler.is_compiling():
                x = x + nn.functional.scaled_dot_product_attention(h, h.roll(1, -1), h)
            else:
                x = x + (h @ h.roll(1, -1).mT / 8).softmax(-1) @ h
        return x, x.softmax(-1), x.relu(), x.argmax(-1)

    imported = import_model(Keeper(step), (torch.randn(1, 2, 50, 64).to(dtype),))
    assert len(imported.signatures["main"].outputs) == 4


def checks_its_input(self, x):
    assert torch.compiler.is_compiling() or x.max() < 3
    return warms_up(self, x)


@pytest.mark.parametrize("step", [lambda self, x: warms_up(self, self.cache[x]), checks_its_input])
def test_state_is_found_though_the_example_is_out_of_range(step):
    model = Keeper(step)
    with pytest.raises(xpuc.XpucError, match="changes count in a call"):
        import_model(model, (torch.tensor([99]),))
