"""A target on lavapipe whose cooperative matrices have register layouts like NVIDIA's."""

import dataclasses

from xpuc.compiler.codegen.schedules.matrix import units
from xpuc.compiler.codegen.schedules.matrix.cooperative import CooperativeUnit
from xpuc.compiler.codegen.spirv.builder import enum, vector
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import I32
from xpuc.targets.matrices import RESULT, RIGHT, RegisterLayout, cooperative

LAID_OUT = "laid-out"


class _LaidOutUnit(CooperativeUnit):
    """Lavapipe's own layouts differ, so elements enter and leave a matrix through shared local memory."""

    def fragment(self, role, elements):
        memory, start, places = self._scratch(role)
        per_word = 1 if role == RESULT else 2
        for at in range(0, len(elements), per_word):
            memory.store(
                start + places[at] // per_word, vector(elements[at : at + per_word]).reinterpret("i32")
            )
        self.synchronize()
        return self._load(role, memory.pointer(start, 4), 8 // per_word, is_row_major=role != RIGHT)

    def elements(self, result):
        memory, start, places = self._scratch(RESULT)
        self.store(result, memory, start, 8)
        self.synchronize()
        return [memory.load(start + place).bitcast("f32") for place in places]

    def synchronize(self):
        """A sub-group is one vector there, and each control barrier would take long to compile."""
        semantics = enum("memory_semantics", "AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible")
        self.k.op("MemoryBarrier", None, memory_scope=enum("scope", "Subgroup"), memory_semantics=semantics)

    def _scratch(self, role):
        self.synchronize()
        memory = self.k.once_in_kernel(self, lambda: LocalMemory(self.k, I32.with_lanes(4), self.teams * 64))
        row, column = self.place(role)
        return (
            memory,
            self.team * 64,
            [(row + down) * 8 + column + across for down, across in self.offsets(role)],
        )


def simulate(targets, set_item=dict.__setitem__):
    """Add the target `LAID_OUT`. A test passes `monkeypatch.setitem`."""
    layout = RegisterLayout("w2 e1 e2", "e0 w0 w1")
    matrices = cooperative((8, 8, 8), 8, layout)
    set_item(
        targets,
        LAID_OUT,
        dataclasses.replace(targets["vulkan-lavapipe"], name=LAID_OUT, matrices=matrices, registers=256),
    )
    set_item(units._UNITS, "cooperative", _LaidOutUnit)
