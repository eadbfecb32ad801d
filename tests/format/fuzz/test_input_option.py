"""Whatever is typed after `--input` is refused with an `XpucError`, or is read as what it says."""

from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st

from tests.format.fuzz.mutations import fuzzed
from xpuc import XpucError
from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.compiler.loading.shape_syntax import Input, parse_inputs
from xpuc.format.dtypes import DTYPES

PIECES = [
    *[
        "x",
        "X",
        "*",
        ",",
        ":",
        "=",
        "@",
        "..",
        ".",
        "[",
        "]",
        "(",
        ")",
        "?",
        "-",
        "-1",
        "0",
        "1",
        "3",
        "224",
        "None",
        "batch",
        "B",
        "N",
        "max",
        "f32",
        "int64",
        "half",
        "torch.",
        "torch.Size",
    ],
    *[
        " ",
        "\n",
        "\0",
        "\ud800",
        "\N{MULTIPLICATION SIGN}",
        "\N{ARABIC-INDIC DIGIT THREE}",
        "\N{SUPERSCRIPT TWO}",
    ],
    *[".npy", "9" * 20, "9" * 5000],
]
# With no separator of folders, the text can name nothing outside the test's own folder.
TEXTS = st.lists(st.sampled_from(PIECES), max_size=10).map("".join) | st.text(
    st.characters(exclude_characters="/\\")
)

NAMES = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,6}", fullmatch=True)
BOUNDS = st.tuples(st.integers(1, 9), st.integers(10, 2**20))
EXTENTS = (
    st.integers(0, 2**20)
    | st.just(Range())
    | st.sampled_from(["batch", "B", "max_len", "x", "tokens2", "n_x"]).map(Range)
    | BOUNDS.map(lambda bounds: Range(None, *bounds))
    | st.just(Range("width", 2, 64))
)


@fuzzed
@given(texts=st.lists(TEXTS, min_size=1, max_size=2))
@example(texts=["1" + " " * 100_000 + "x"])
@example(texts=["1x" * 65 + "1"])
@example(texts=[f"n:{2**64}..,3"])
@example(texts=["\ud800.npy"])
def test_any_text(tmp_path, monkeypatch, texts):
    monkeypatch.chdir(tmp_path)
    with suppress(XpucError):
        for each in parse_inputs(texts):
            bounds = [(n,) if isinstance(n, int) else (n.lower or 0, n.upper or 0) for n in each.shape]
            assert len(bounds) <= 64 and all(0 <= n < 2**63 for pair in bounds for n in pair)
            assert each.dtype in (None, *DTYPES)


@fuzzed
@given(name=st.none() | NAMES, shape=st.lists(EXTENTS, max_size=5), dtype=st.sampled_from([None, *DTYPES]))
def test_an_input_is_read_as_a_hint_spells_it(name, shape, dtype):
    described = Input(name, tuple(shape), dtype)
    assert parse_inputs([str(described)]) == [described]
