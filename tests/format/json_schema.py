"""Derives the published JSON Schema from the classes: `python -m tests.format.json_schema` rewrites it."""

import json
from importlib.resources import files
from pathlib import Path

import msgspec

from xpuc.format import sizes
from xpuc.format.debug import DebugInfo
from xpuc.format.manifest import FORMAT_VERSION, Check, Copy, If, Launch, Let, Manifest, Read, While
from xpuc.format.pipelines import PipelineSettings

PUBLISHED = Path(files("xpuc.format") / "artifact.schema.json")
INSTRUCTIONS = (Launch, Copy, Read, Let, Check, If, While)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def operation(operators, operand, least, most=None):
    bounds = {"minItems": 1 + least} | ({"maxItems": 1 + most} if most else {})
    return {"type": "array", "prefixItems": [{"enum": list(operators)}], "items": ref(operand), **bounds}


CUSTOM_TYPES = {
    "Size": {
        "description": "An int64, a symbol's name, or an operator and its operands.",
        "anyOf": [
            {"type": "integer", "minimum": sizes.INT64[0], "maximum": sizes.INT64[-1]},
            {"type": "string"},
            operation(["+", "*", "min", "max"], "Size", 1),
            operation(["//", "%"], "Size", 2, 2),
            operation(sizes.ROUNDINGS, "Number", 1, 1),
            operation(sizes.COMPARISONS, "Number", 2, 2),
        ],
    },
    "Number": {
        "description": "A size, or an expression in float64.",
        "anyOf": [ref("Size"), operation(sizes.FLOAT_OPERATORS, "Number", 2, 2)],
    },
    "Float": {
        "anyOf": [
            {"type": "number"},
            {
                "type": "object",
                "properties": {"float": {"enum": ["inf", "-inf", "nan"]}},
                "required": ["float"],
            },
        ]
    },
    "Constant": {"anyOf": [{"type": ["boolean", "string", "null"]}, ref("Float")]},
    "Instruction": {
        "type": "object",
        "properties": {"op": {"enum": [kind.op for kind in INSTRUCTIONS]}},
        "required": ["op"],
        "allOf": [
            {"if": {"properties": {"op": {"const": kind.op}}}, "then": ref(kind.__name__)}
            for kind in INSTRUCTIONS
        ],
    },
    "Checksums": {
        "description": "The member checksums.json: the CRC-32 of each other member's content.",
        "type": "object",
        "additionalProperties": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
        "required": ["manifest.json", "weights.safetensors"],
    },
}


def derive():
    _, classes = msgspec.json.schema_components(
        [Manifest, *INSTRUCTIONS, *PipelineSettings.__subclasses__(), DebugInfo],
        schema_hook=lambda custom: ref(custom.__name__),
    )
    classes["Manifest"]["properties"]["format_version"] = {"const": FORMAT_VERSION}
    classes["Manifest"]["required"].append("format_version")
    for each in classes.values():
        # Python 3.13 strips a docstring's indentation, and `dataclass` makes one up where there is none.
        text = " ".join(each.pop("description", "").split())
        if text and not text.startswith(f"{each['title']}("):
            each["description"] = text
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"manifest.json of an xpuc artifact, format {FORMAT_VERSION}",
        **ref("Manifest"),
        "$defs": dict(sorted((classes | CUSTOM_TYPES).items())),
    }


if __name__ == "__main__":
    PUBLISHED.write_text(json.dumps(derive(), indent=1) + "\n")
