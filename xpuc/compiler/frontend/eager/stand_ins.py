"""Stand-ins for values that differ from call to call, which show whether a model's result depends on them."""

import builtins
import contextlib
import datetime
import math
import operator
import os
import random
import secrets
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.interception import is_library, replacing
from xpuc.compiler.frontend.capture.sources import current_site
from xpuc.support.sites import Site

_CLOCKS = vars(time).keys() & {
    *("time", "monotonic", "perf_counter", "process_time", "thread_time"),
    "clock_gettime",  # Windows lacks it.
}
_ALWAYS = [
    *(getattr(time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")),
    *(getattr(secrets, name) for name in secrets.__all__ if name != "compare_digest"),
    *(os.urandom, getattr(os, "getrandom", os.urandom), os.times, uuid.uuid1, uuid.uuid4),
    # Unlike the rest of np.random, these are no methods of its generator.
    *(np.random.sample, np.random.ranf),
]
_WITHOUT_ARGUMENTS = [
    *(random.Random, random.seed, np.random.default_rng, np.random.RandomState, np.random.seed),
    *(np.random.SeedSequence, *np.random.BitGenerator.__subclasses__()),
    *(time.localtime, time.gmtime, time.ctime),
]
"""They take a seed or a time, and otherwise ask the operating system."""
_CALENDARS = [datetime.datetime, datetime.date]
_UNREPEATABLE = {id(each) for each in (*_ALWAYS, *_WITHOUT_ARGUMENTS, *_CALENDARS)}

_IN_SECONDS = [getattr(time, clock) for clock in _CLOCKS]
_SLOWING = 10_000
"""An hour of tracing is then less than a second."""

_MOST_QUESTIONS = 10_000
"""A loop on an unknown condition would never end."""


def is_unrepeatable(value: object) -> bool:
    """Whether it is a clock or a source of entropy."""
    return id(value) in _UNREPEATABLE or issubclass(type(value), random.SystemRandom)


class Needed(BaseException):
    """The model cannot go on without the real value. It passes the model's own `except Exception`."""


@dataclass
class UnknownsLog:
    """One call with unknown values."""

    answers: Mapping[str, bool]
    """Which way to go at each line that branches on one. The default is false."""
    questions: list[str] = field(default_factory=list)
    uses: list[tuple["Unknown", Site]] = field(default_factory=list)
    """What was computed with, or branched on, and where."""
    is_stuck: bool = False

    def other_answers(self) -> Iterator[dict[str, bool]]:
        """For each way that the call could have gone instead."""
        answers = dict(self.answers)
        for question in self.questions:
            if question not in answers:
                yield answers | {question: True}
                answers[question] = False

    def last_use(self) -> tuple["Unknown", Site]:
        return max(reversed(self.uses), key=lambda use: bool(use[1]))


class Unknown:
    """Whatever is computed from it is unknown too. It is no number, so C code has to ask for one."""

    __array_ufunc__ = None

    def __init__(
        self, probe: UnknownsLog, name: str, is_drawn: bool, bounds: Any = (-math.inf, math.inf)
    ) -> None:
        vars(self).update(probe_=probe, name_=name, is_drawn_=is_drawn, bounds_=bounds, is_now_=False)

    def _derive(self, *_: object, **__: object) -> "Unknown":
        self.probe_.uses.append((self, current_site()))
        return Unknown(self.probe_, self.name_, self.is_drawn_)

    def _need(self, *_: object, **__: object) -> NoReturn:
        self._derive()
        self.probe_.is_stuck = True
        raise Needed

    def _subtract(self, other: object) -> "Unknown":
        """A call is taken to meet any time limit of a second or more."""
        difference = self._derive()
        if self.is_now_ and isinstance(other, Unknown) and other.is_now_:
            vars(difference)["bounds_"] = (0, 1)
        return difference

    def _compare(self, relation: Callable[[Any, Any], bool], other: object) -> Any:
        """A draw is never below a probability of 0, nor above one of 1."""
        low, high = self.bounds_
        if isinstance(other, int | float) and not low < other < high:
            return relation(math.nextafter(low, high), other)
        return self._derive()

    def __bool__(self) -> bool:
        self._derive()
        probe: UnknownsLog = self.probe_
        probe.questions.append(f"{current_site()} #{sys._getframe(1).f_lasti}")
        if len(probe.questions) > _MOST_QUESTIONS:
            self._need()
        return probe.answers.get(probe.questions[-1], False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return (
            (lambda *args, **kwargs: _drawn(self, name, args, kwargs)) if name in _DRAWS else self._derive()
        )

    def __format__(self, _: str) -> str:
        self._derive()
        return "?"

    def __repr__(self) -> str:
        return format(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))._derive()

    def __array_function__(self, *_: object) -> "Unknown":
        return self._derive()


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_UNARY = ("neg", "pos", "abs", "invert", "round", "floor", "ceil")
_ACCESS = ("call", "next", "contains", "getitem", "setitem", "delitem")
_BINARY = (*_ARITHMETIC, *_BITWISE)
for _name in (*_UNARY, *_ACCESS, *_BINARY, *(f"r{name}" for name in _BINARY)):
    setattr(Unknown, f"__{_name}__", Unknown._derive)
Unknown.__sub__ = Unknown._subtract  # type: ignore[operator]
for _name in ("index", "int", "float", "complex", "len", "iter", "hash", "array"):
    setattr(Unknown, f"__{_name}__", Unknown._need)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Unknown, f"__{_name}__", lambda a, b, _name=_name: a._compare(getattr(operator, _name), b))

_DRAWS = ("random", "rand", "random_sample", "uniform", "shuffle")


def _drawn(generator: Unknown, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Unknown:
    if method == "shuffle" or "out" in kwargs:
        generator._need()
    result = generator._derive()
    vars(result)["is_now_"] = method in _CLOCKS
    is_interval = method == "uniform" and len(args) == 2 and all(type(each) in (int, float) for each in args)
    if method in _DRAWS and not kwargs and (is_interval or not args):
        vars(result)["bounds_"] = sorted(args) or (0, 1)
    return result


@contextlib.contextmanager
def builtins_taking_unknowns() -> Iterator[None]:
    """`len`, `sum` and the like give an unknown of an unknown, which a method cannot make them do."""

    def lenient(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (
                first._derive() if type(first) is Unknown and not args else function(first, *args, **kwargs)
            )

        return call

    with contextlib.ExitStack() as stack:
        for name in ("len", "sum", "min", "max", "sorted"):
            stack.enter_context(replacing(builtins, name, lenient(getattr(builtins, name))))
        yield


def stand_in(probe: UnknownsLog, name: str, value: Any) -> Any:
    """For the value of the variable `name`."""
    owner = getattr(value, "__self__", value)
    is_drawn = is_unrepeatable(value) or isinstance(
        owner, random.Random | np.random.RandomState | np.random.Generator
    )
    unknown = Unknown(probe, name, is_drawn)
    return _Source(value, unknown) if is_drawn and callable(value) else unknown


def slowed(source: Any) -> Callable[..., float] | None:
    """If it is a clock, one by which the model's code meets its time limits while it is traced."""
    if not any(source is clock for clock in _IN_SECONDS):
        return None
    starts: dict[Any, float] = {}

    def read(*which: Any) -> float:
        now: float = source(*which)
        if is_library(sys._getframe(1).f_globals.get("__name__")):
            return now
        start = starts.setdefault(which, now)
        return start + (now - start) / _SLOWING

    return read


class _Source:
    """A function or a class that libraries and other threads may be using too. They get the real one."""

    def __init__(self, real: Any, unknown: Unknown) -> None:
        self._real, self._unknown, self._thread = real, unknown, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_given = any(each is not None for each in (*args, *kwargs.values()))
        if (
            threading.get_ident() != self._thread
            or is_library(sys._getframe(1).f_globals.get("__name__"))
            or (is_given and self._real in (*_WITHOUT_ARGUMENTS, *_CALENDARS))
        ):
            return self._real(*args, **kwargs)
        if getattr(self._real, "__name__", "") == "seed":
            self._unknown._need()
        return _drawn(self._unknown, getattr(self._real, "__name__", ""), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return _Source(found, self._unknown) if name in ("now", "utcnow", "today") else found

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._real)
