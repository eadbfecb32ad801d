"""Ways to spoil bytes and JSON, as Hypothesis strategies."""

import copy
import json
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = os.environ.get("FUZZ_EXAMPLES")

fuzzed = settings(
    max_examples=int(_EXAMPLES or 40),
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
"""The same few examples each time, unless `make fuzz` asks for many new ones."""

_NUMBERS = [0, 1, -1, 2, 3, 7, 64, 2**16, 2**31 - 1, 2**31, 2**32, 2**62, 2**63, -(2**63), 10**30, 10**400]
_WORDS = ["", "main", "batch", "device.lanes", "int8", "bool", "complex64", "fault", "size", "\0", "\ud800"]
_WORDS += ["launch", "copy", "read", "let", "check", "if", "while", "real", "truth", "float16", "fless"]
_ODDITIES = [
    None,
    True,
    0.5,
    1e300,
    [],
    {},
    [[]],
    [1] * 99,
    {"float": "nan"},
    ["//", 1, 0],
    ["%", "batch", 0],
    ["fdiv", "n", 0],
    ["floor", ["pow", "n", 999]],
]
_FIELDS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff", b"\xff\xff\xff\x7f", b"PK\1\2", b"-", b"9"]


@st.composite
def spoiled_bytes(draw, content):
    random, spoiled = draw(st.randoms(use_true_random=True)), bytearray(content)
    for _ in range(random.choice([1, 1, 2, 5])):
        # Headers are at the two ends.
        reach = random.choice([len(spoiled), min(len(spoiled), 400)])
        place = random.randrange(reach or 1)
        place = random.choice([place, max(len(spoiled) - 1 - place, 0)])
        old, field = spoiled[place : place + 1], random.choice(_FIELDS)
        flipped = (1, bytes(byte ^ 1 << random.randrange(8) for byte in old))
        edits = [flipped, flipped, flipped, (len(field), field), (len(field), field), (0, field), (3, b"")]
        length, new = random.choice([*edits, (len(spoiled), b"")])
        spoiled[place : place + length] = new
    return bytes(spoiled)


@st.composite
def spoiled_json(draw, text):
    random, document = draw(st.randoms(use_true_random=True)), json.loads(text)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (parent, key), (other, other_key) = random.choice(places), random.choice(places)
        old = parent[key]
        alike = [each[name] for each, name in places if type(each[name]) is type(old)]
        values = [random.choice(alike), other[other_key], random.choice(_ODDITIES + _NUMBERS + _WORDS)]
        if isinstance(old, int):
            values += [old + 1, old - 1, random.choice(_NUMBERS), ["*", old, random.choice(_NUMBERS)]]
        if isinstance(old, str):
            values += [random.choice(_WORDS), random.choice(alike)]
        if isinstance(old, list):
            values += [old + old[-1:], old[::-1]]
        if random.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(random.choice(values))
    return json.dumps(document).encode()


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
