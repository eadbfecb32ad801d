"""Text-in, text-out tests of passes, in the manner of LLVM's FileCheck.

    check_pass(EliminateFp64(target), '''
        // CHECK: arith.constant 1.0{{.*}} : f32
        // CHECK-NOT: f64
        func.func @main() ...
    ''')

| Directive | Its pattern must appear |
|---|---|
| `CHECK:` | after the previous match |
| `CHECK-SAME:`, `CHECK-NEXT:` | on the line of the previous match, on the line after it |
| `CHECK-COUNT-3:` | exactly three times in the whole text |
| `CHECK-NOT:` | nowhere between the matches around it |

A pattern is literal but for runs of spaces, `{{regex}}`, `[[NAME:regex]]`, which captures, and `[[NAME]]`.
"""

import re

from torch_mlir import ir

from xpuc.ir.ops import new_context

_DIRECTIVE = re.compile(r"//\s*CHECK(?:-([A-Z]+)(?:-(\d+))?)?:\s*(.*\S)")
_SPECIAL = re.compile(r"\{\{(.*?)\}\}(?!\})|\[\[([A-Z_][A-Z_0-9]*)(?::(.*?))?\]\](?!\]\])|(\s+)")


def parse(text):
    return ir.Module.parse(text, new_context())


def run_pass(passes, text, locations=False):
    """The text of the module after a pass, or after a list of them."""
    module = parse(text)
    for each in passes if isinstance(passes, list | tuple) else [passes]:
        each.run(module)
    return module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)


def check_pass(passes, text, locations=False):
    """Run passes on `text`, and hold the result to the directives in its comments."""
    output = run_pass(passes, text, locations)
    filecheck(output, text)
    return output


def filecheck(output, checks):
    directives = _DIRECTIVE.findall(checks)
    assert directives, "there is nothing to check"
    captures, position, forbidden = {}, 0, []

    def forbid_until(end):
        for pattern in forbidden:
            assert not _compile(pattern, captures).search(output, position, end), (
                f"found {pattern!r} in\n{output}"
            )
        forbidden.clear()

    for kind, count, pattern in directives:
        if kind == "NOT":
            forbidden.append(pattern)
        elif kind == "COUNT":
            found = len(_compile(pattern, captures).findall(output))
            assert found == int(count), f"found {pattern!r} {found} times, not {count}, in\n{output}"
        else:
            match = _compile(pattern, captures).search(output, *_window(output, position, kind))
            assert match, f"no {pattern!r} after line {output.count(chr(10), 0, position) + 1} of\n{output}"
            forbid_until(match.start())
            captures |= match.groupdict()
            position = match.end()
    forbid_until(len(output))


def _window(output, position, kind):
    def line_end(start):
        return (output + "\n\n").index("\n", start)

    end = line_end(position)
    return {"": (position, len(output)), "SAME": (position, end), "NEXT": (end + 1, line_end(end + 1))}[kind]


def _compile(pattern, captures):
    parts, position, defined = [], 0, set()
    for match in _SPECIAL.finditer(pattern):
        regex, name, definition, space = match.groups()
        parts.append(re.escape(pattern[position : match.start()]))
        position = match.end()
        if space:
            parts.append(r"[ \t]+")
        elif not name:
            parts.append(f"(?:{regex})")
        elif definition:
            parts.append(f"(?P<{name}>{definition})")
            defined.add(name)
        else:
            parts.append((f"(?P={name})" if name in defined else re.escape(captures[name])) + r"(?!\w)")
    return re.compile("".join([*parts, re.escape(pattern[position:])]))
