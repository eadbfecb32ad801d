"""Artifacts with a kernel that is valid SPIR-V, and wrong."""

from dataclasses import replace

import numpy as np

_EXT_INST, _STORE, _FADD, _FSUB, _FMUL, _FDIV = 12, 62, 129, 131, 133, 136
_OTHER_OPCODE = {_FADD: _FSUB, _FSUB: _FADD, _FMUL: _FADD, _FDIV: _FMUL}
_MIX_FOR_FMA = {"kernel": (26, 99), "shader": (50, 46)}


def with_wrong_arithmetic(artifact, variant, module):
    fma, mix = _MIX_FOR_FMA[variant.flavour]

    def alter(opcode, words):
        if opcode in _OTHER_OPCODE:
            words[0] += _OTHER_OPCODE[opcode] - opcode
        elif opcode == _EXT_INST and words[4] == fma:
            words[4] = mix
        return words

    return _rewritten(artifact, module, alter)


def without_stores(artifact, module):
    return _rewritten(artifact, module, lambda opcode, words: [] if opcode == _STORE else words)


def _rewritten(artifact, module, alter):
    words = np.frombuffer(artifact.modules[module], "<u4").tolist()
    new, place = words[:5], 5
    while place < len(words):
        length, opcode = divmod(words[place], 2**16)
        new += alter(opcode, words[place : place + length])
        place += length
    return replace(artifact, modules={**artifact.modules, module: np.array(new, "<u4").tobytes()})
