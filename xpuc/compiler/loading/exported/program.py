"""A file from `torch.export.save`, read without the libraries that the model was written with."""

import io
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.examples import fits_program
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.signature import keys_in
from xpuc.compiler.loading.errors import incompatible, needs_trust
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.loading.exported.aliases import count_tensors, refuse_merged_inputs, with_weights_tied
from xpuc.compiler.loading.exported.code import code_in
from xpuc.compiler.loading.exported.modes import resolve_program_mode
from xpuc.compiler.loading.modes import Mode
from xpuc.compiler.loading.pickled.reader import Reader
from xpuc.support.errors import XpucError, explaining

_MODEL = "model"
_PICKLED_CONSTANTS = (constants.CUSTOM_OBJ_FILENAME_PREFIX, constants.OPAQUE_OBJ_FILENAME_PREFIX)


def load_exported(path: Path, trust: bool, mode: Mode) -> Loaded:
    """As `torch.export.load`, but on the CPU and with plain containers."""
    stored: Any = {}
    with explaining(lambda error: _explain(error, path, stored)):
        with path.open("rb") as file, _Archive(file, path, trust) as archive:
            version = archive.read_string(constants.ARCHIVE_VERSION_PATH)
            if version != constants.ARCHIVE_VERSION_VALUE:
                raise incompatible(path, f"its archive has version {version}")
            stored = archive.read_json(constants.MODELS_FILENAME_FORMAT.format(_MODEL))
            if (major := stored["schema_version"]["major"]) != schema.SCHEMA_VERSION[0]:
                raise incompatible(path, f"it was exported by {_exporter(stored)}, with schema {major}")
            if not trust and (reason := next(code_in(stored), None)):
                raise needs_trust(path, reason)
            state = archive.tensors(_package._load_state_dict)
            literals = archive.tensors(_package._load_constants)
            examples = count_tensors(
                archive.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL))
            )
            example = archive.example()
        program = _deserialize(stored, state, literals)
    refuse_merged_inputs(program, examples)
    resolve_program_mode(program, path, mode)
    program = with_weights_tied(program)
    tensors = tensors_in(example)
    return Loaded(program, Source(program, tensors) if fits_program(program, tensors) else None)


class _Archive(PT2ArchiveReader):
    """Shows PyTorch's loaders a file that was saved from the CPU, and no pickle that is not trusted."""

    def __init__(self, file: Any, path: Path, trust: bool) -> None:
        super().__init__(file)
        self._path, self._trust = path, trust

    def __enter__(self) -> "_Archive":
        return self

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name), object_hook=_on_cpu)

    def read_string(self, name: str) -> str:
        if not name.endswith(".json"):
            return super().read_string(name)
        payloads = self.read_json(name)
        for key, payload in payloads["config"].items():
            if not self._trust and (
                payload["use_pickle"] or payload["path_name"].startswith(_PICKLED_CONSTANTS)
            ):
                raise needs_trust(self._path, f"stores {key!r} as a pickle")
        return json.dumps(payloads)

    def example(self) -> Any:
        """The example inputs, unless there are none or they need classes of the model's libraries."""
        try:
            saved = self.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL))
            return Reader(self._path, trust=False).read(io.BytesIO(saved))
        except (RuntimeError, XpucError):
            return None

    def tensors(self, load: Any) -> dict[str, Any]:
        found = load(self, _MODEL)
        # PyTorch 2.8 stored them all in one pickle.
        return dict(
            Reader(self._path, self._trust).read(io.BytesIO(found)) if isinstance(found, bytes) else found
        )


def _on_cpu(node: dict[str, Any]) -> dict[str, Any]:
    is_device = node.keys() <= {"type", "index"} and node.get("type", "meta") != "meta"
    return {"type": "cpu", "index": None} if is_device else node


def _deserialize(stored: Any, state: dict[str, Any], tensors: dict[str, Any]) -> ExportedProgram:
    program = serialize._dict_to_dataclass(schema.ExportedProgram, stored)
    for call in program.graph_module.module_call_graph:
        if call.signature:
            call.signature.in_spec = _with_plain_containers(call.signature.in_spec)
            call.signature.out_spec = _with_plain_containers(call.signature.out_spec)
    return serialize.ExportedProgramDeserializer().deserialize(program, state, tensors, b"")


def _with_plain_containers(spec: str) -> str:
    protocol, root = json.loads(spec)
    return json.dumps([protocol, _plain(root)])


def _plain(node: dict[str, Any]) -> dict[str, Any]:
    """A class that names its children becomes a dict, and any other a tuple."""
    children = [_plain(child) for child in node["children_spec"]]
    kind = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(node["type"])
    if node["type"] is None:
        return {**node, "children_spec": children}
    if kind in (tuple, list, dict, OrderedDict):
        # PyTorch would import the module of a key that is an enum.
        context = json.loads(node["context"], object_hook=lambda member: member["name"])
        return {**node, "context": json.dumps(context), "children_spec": children}
    try:
        keys = keys_in(json.loads(node["context"]), len(children))
    except (TypeError, ValueError):
        keys = keys_in(node["context"], len(children))
    name = "builtins.tuple" if keys is None else "builtins.dict"
    return {"type": name, "context": json.dumps(keys), "children_spec": children}


def _exporter(stored: Any) -> str:
    return f"version {stored.get('torch_version', 'unknown')}"


def _explain(error: Exception, path: Path, stored: Any) -> XpucError:
    cause = str(error.__cause__ or "")
    if cause.startswith("We failed to resolve "):
        operator = cause.split()[4]
        if not operator.startswith("torch.ops.aten."):
            return XpucError(
                f"{path} calls {operator}, which is not PyTorch's", "export the model without it"
            )
        return incompatible(path, f"it was exported by {_exporter(stored)}, and calls {operator}")
    release = str(stored.get("torch_version", torch.__version__)).split(".")[:2]
    if "with version" in str(error) or release != torch.__version__.split(".")[:2]:
        return incompatible(path, f"it was exported by {_exporter(stored)}: {summary_of(error)}")
    return XpucError(
        f"cannot load the exported program in {path}: {summary_of(error)}",
        "it may be damaged; copy or export it again",
    )
