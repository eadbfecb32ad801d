"""Telling the kinds of model file apart by their content, and naming what is no model. Needs no PyTorch."""

import os
import re
import zipfile
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from xpuc.compiler.loading.errors import cut_short, incompatible
from xpuc.format.arrays import starts_safetensors
from xpuc.format.repository import ADAPTER_CONFIG, inner_folders_hint
from xpuc.format.safetensors import read_header
from xpuc.support.errors import XpucError
from xpuc.support.files import reading_download
from xpuc.support.open_files import OpenFile
from xpuc.support.wording import list_some


class Kind(Enum):
    EXPORTED = auto()
    TORCHSCRIPT = auto()
    PICKLED = auto()
    SAFETENSORS = auto()
    GGUF = auto()
    ONNX = auto()


SPLIT_GGUF = re.compile(r"(.*)-(\d{5})-of-\d{5}\.gguf", re.DOTALL)
"""A part's name: that of the model, and its number."""
_EXTERNAL_DATA = re.compile(r"(.*\.onnx)[._]data(_\d+)?", re.DOTALL)
_DESCRIPTIONS = ("config.json", "modules.json", "model_index.json", ADAPTER_CONFIG)
_GIVE_A_MODEL = (
    "give a file from torch.export.save, torch.jit.save or torch.save, an ONNX or GGUF file, "
    "or a Hugging Face folder"
)
_DOWNLOAD = "download the file itself; on the Hugging Face hub, its address has /resolve/ and not /blob/"
_FOREIGN = [
    (rb"\Z", "is empty", "download, copy or save it again"),
    (rb"(?i)\s*<(!doctype|html|head|body|!--|\?xml)", "is an HTML page, not the model", _DOWNLOAD),
    (
        rb'(?i)\s*(\{\s*"(error|message|detail)"|(entry |repository |404:? )?not found|access |invalid user)',
        "is a server's error message, not the model",
        _DOWNLOAD,
    ),
    (rb"\s*\{", "is JSON, not a model", "for a Hugging Face model, give the folder that holds it"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "is compressed", "unpack it first"),
    (rb"\0{64}", "starts with zeros, as an unfinished download does", "download or copy it again"),
    (rb"\x89HDF", "is an HDF5 file", _GIVE_A_MODEL),
    (rb"\x93NUMPY", "is a NumPy array, not a model", "give it with --input"),
    (rb"", "is not a model file", _GIVE_A_MODEL),
]


def recognize(path: Path) -> Kind:
    if not os.path.lexists(path) and re.fullmatch(r"[\w-]+/[\w.-]+", str(path)) and not path.parent.exists():
        raise XpucError(f"{path} does not exist", f"check the path; for a model on the hub, write hf:{path}")
    with reading_download(path) as file:
        # Raw tensors may start with any bytes.
        if named := _EXTERNAL_DATA.fullmatch(path.name):
            raise XpucError(
                f"{path} holds the weights of an ONNX file, and no graph",
                f"give {path.with_name(named[1])}, and keep this file beside it",
            )
        start = file.read(256)
        if starts_safetensors(start):
            try:
                read_header(OpenFile(file, path), range(path.stat().st_size))
            except ValueError:
                raise cut_short(path) from None
            return Kind.SAFETENSORS
        if start.startswith(b"PK"):
            return _kind_of_archive(path, _members(file))
    if re.match(rb"\x80[\x02-\x05]", start):
        return Kind.PICKLED
    if start.startswith(b"GGUF"):
        return Kind.GGUF
    # The version of its format comes first, and then any other field of ONNX's `ModelProto`.
    if re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", start):
        return Kind.ONNX
    text = start.removeprefix(b"\xef\xbb\xbf")
    problem, hint = next((problem, hint) for pattern, problem, hint in _FOREIGN if re.match(pattern, text))
    raise XpucError(f"{path} {problem}", hint)


def check_folder(folder: Path) -> None:
    """Refuses one that is not from `save_pretrained`, and points to the models inside it."""
    described = [name for name in _DESCRIPTIONS if (folder / name).exists()]
    has_weights = any(any(folder.glob(each)) for each in ("*.safetensors*", "pytorch_model*"))
    if described and (has_weights or described != ["config.json"]):
        return
    patterns = "*.onnx", "*.gguf", "*/*.onnx", "*/*.gguf"
    files = [each for pattern in patterns for each in sorted(folder.glob(pattern))]
    if firsts := [f for f in files if not (part := SPLIT_GGUF.fullmatch(f.name)) or int(part[2]) == 1]:
        raise XpucError(
            f"{folder} is a folder, and an ONNX or GGUF model is given as its file",
            f"give {'one of ' * (len(firsts) > 1)}{list_some(map(str, firsts))}",
        )
    if not described:
        raise XpucError(
            f"{folder} is a directory with no config.json",
            inner_folders_hint(folder, _DESCRIPTIONS)
            or "give a model file, or a folder from save_pretrained",
        )


def _kind_of_archive(path: Path, members: list[str] | None) -> Kind:
    if members is None:
        raise cut_short(path)
    # PyTorch puts an archive's members in one folder, named after the file as it was first called.
    inner = {member.partition("/")[2] for member in members}
    if "models/model.json" in inner:
        return Kind.EXPORTED
    if "constants.pkl" in inner:
        return Kind.TORCHSCRIPT
    if "data.pkl" in inner:
        return Kind.PICKLED
    if members and all(member.endswith(".npy") for member in members):
        raise XpucError(f"{path} holds NumPy arrays", f"give it with --input, and {_GIVE_A_MODEL}")
    if "manifest.json" in members:
        raise XpucError(f"{path} is already compiled", "load it with xpuc.load_compiled or `xpuc run`")
    if "serialized_exported_program.json" in members:
        raise incompatible(path, "it was exported by version 2.7 or older")
    if "model.json" in inner:
        raise incompatible(path, "it is TorchScript of version 1.2 or older")
    if any(name.startswith("data/aotinductor/") for name in inner):
        raise XpucError(f"{path} is an AOTInductor package, which has no graph", _GIVE_A_MODEL)
    raise XpucError(f"{path} is a zip archive of something else", f"unpack it, or {_GIVE_A_MODEL}")


def _members(file: BinaryIO) -> list[str] | None:
    try:
        entries = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    # In a file that is cut short, `zipfile` may find the directory of an archive that is stored inside it.
    whole = min((entry.header_offset for entry in entries), default=0) == 0
    return [entry.filename for entry in entries] if whole else None
