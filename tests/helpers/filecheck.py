"""Text-in, text-out tests of passes, with the directives of LLVM's FileCheck in the input's comments.

check_pass(EliminateFp64(target), '''
    // CHECK: arith.constant 1.0{{.*}} : f32
    // CHECK-NOT: f64
    func.func @main() ...
''')
"""

import io

from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import Options
from filecheck.parser import Parser, pattern_for_opts
from torch_mlir import ir

from xpuc.ir.ops import new_context


def parse(text):
    return ir.Module.parse(text, new_context())


def run_pass(passes, text, locations=False):
    """The text of the module after a pass, or after a list of them."""
    module = parse(text)
    for each in passes if isinstance(passes, list | tuple) else [passes]:
        each.run(module)
    return module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)


def check_pass(passes, text, locations=False, counts=None):
    """Run passes on `text`, and hold the result to the directives in its comments.

    `counts` says how often strings occur in the whole result. `CHECK-COUNT` would allow more.
    """
    output = run_pass(passes, text, locations)
    if "CHECK" in text or not counts:
        filecheck(output, text)
    for string, count in (counts or {}).items():
        assert output.count(string) == count, f"{string!r} should occur {count} times in\n{output}"
    return output


def filecheck(output, checks):
    options = Options("checks")
    directives = Parser(options, io.StringIO(checks), *pattern_for_opts(options))
    matcher = Matcher(options, FInput("output", output + "\n"), directives)
    matcher.stderr = io.StringIO()
    assert matcher.run() == 0, f"{matcher.stderr.getvalue()}\n{output}"
