"""A Stable Diffusion pipeline from a folder of diffusers, or from the hub.

Its parts are loaded one by one, with classes from diffusers and transformers alone. So no code of the
folder's runs, only the files that are needed are fetched, and a missing weight is an error.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from xpuc.compiler.diffusion.build import PIPELINES, other_pipeline_error
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.loading.hugging_face.quantized import stray_scales
from xpuc.compiler.loading.kinds import recognize
from xpuc.format.repository import Repository
from xpuc.support.errors import XpucError, explaining, warn_once
from xpuc.support.extras import importing_diffusers
from xpuc.support.wording import list_some

INDEX = "model_index.json"
_LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_diffusion": "diffusers.pipelines.stable_diffusion",
}
_PARTS = ("scheduler", "tokenizer", "text_encoder", "vae", "unet")


def load_diffusers(place: Path | str) -> Loaded | None:
    """None for what is no pipeline of diffusers. The weights become float32, as they do there by default."""
    repository = Repository(place)
    if repository.find(INDEX) is None:
        return None
    index = repository.read_json(INDEX)
    if (kind := index.get("_class_name")) not in PIPELINES:
        raise other_pipeline_error(f"{repository}, a {kind},")
    with importing_diffusers():
        diffusers = importlib.import_module("diffusers")
    parts: tuple[str, ...]
    options: dict[str, Any]
    if kind == PIPELINES[1]:
        parts = (*_PARTS, "tokenizer_2", "text_encoder_2")
        zeros = index.get("force_zeros_for_empty_prompt", True)
        options = {"force_zeros_for_empty_prompt": zeros, "add_watermarker": False}
        if index.get("add_watermarker"):
            raise XpucError(
                f"{repository} asks for an invisible watermark, which xpuc cannot add",
                f"to go without, remove add_watermarker from {INDEX}",
            )
        if diffusers.utils.is_invisible_watermark_available():
            warn_once(
                "xpuc: the images will lack the invisible watermark that diffusers adds on this machine"
            )
    elif _names_class(index.get("safety_checker")):
        parts, options = (*_PARTS, "feature_extractor", "safety_checker"), {}
    else:
        parts = _PARTS
        options = {"feature_extractor": None, "safety_checker": None, "requires_safety_checker": False}
    with _without_bars(diffusers.utils.logging), _without_bars(transformers.logging):
        for part in parts:
            with explaining(lambda error, part=part: _explain(error, repository, part)):  # type: ignore[misc]
                options[part] = _load_part(repository, part, index.get(part))
    return Loaded(getattr(diffusers, kind)(**options))


def _names_class(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str) for each in entry)


def _load_part(repository: Repository, part: str, entry: Any) -> Any:
    """`entry` is the part's library and class in the index."""
    if not _names_class(entry):
        raise XpucError(f"{repository} has no {part}", "use a whole model that draws from text")
    library, name = entry
    # Older folders use names that transformers has since dropped.
    name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    kind = (
        getattr(importlib.import_module(_LIBRARIES[library]), name, None) if library in _LIBRARIES else None
    )
    if not hasattr(kind, "from_pretrained") or name.startswith("Auto") != name.startswith("Autoencoder"):
        raise XpucError(
            f"the {part} of {repository} is {library}.{name}, which is no class of diffusers or transformers",
            "load the pipeline yourself if you trust it, and pass it to xpuc.compile",
        )
    return _from_pretrained(kind, repository, part)


def _from_pretrained(kind: Any, repository: Repository, part: str) -> Any:
    options: dict[str, Any] = {"subfolder": part, "revision": repository.revision}
    if not issubclass(kind, torch.nn.Module):
        if part.startswith("tokenizer") and not any(
            repository.find(f"{part}/{file}") for file in ("tokenizer.json", "merges.txt")
        ):
            # transformers would make one with an empty vocabulary.
            raise XpucError(f"the {part} of {repository} has no tokenizer.json or merges.txt", _AGAIN)
        return kind.from_pretrained(repository.name, **options)
    config = repository.read_json(f"{part}/config.json")
    if config.get("quantization_config"):
        raise XpucError(
            f"the {part} of {repository} is quantized already", "compile the original model, with --quantize"
        )
    if is_transformers := issubclass(kind, transformers.PreTrainedModel):
        options["config"] = kind.config_class.from_pretrained(repository.name, **options)
        # A configuration may name kernels on the hub, which transformers would fetch and run.
        options["config"]._attn_implementation = None
    options["dtype" if is_transformers else "torch_dtype"] = torch.float32
    options["variant"] = _variant(repository, part, is_transformers)
    model, report = kind.from_pretrained(repository.name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise XpucError(f"the {part} of {repository} lacks the weights {list_some(missing)}", _AGAIN)
    if stray := stray_scales(model, report["unexpected_keys"]):
        raise XpucError(
            f"the {part} of {repository} is quantized, with the scales {list_some(stray)}",
            "compile the original model, with --quantize",
        )
    return model


_AGAIN = "download or save the model again"


def _variant(repository: Repository, part: str, is_transformers: bool) -> str | None:
    """The plain weights if they are there, and else those in fp16."""
    safe, pickled = ("model", "pytorch_model") if is_transformers else ("diffusion_pytorch_model",) * 2
    for variant, mark in ((None, ""), ("fp16", ".fp16")):
        for file in (
            f"{safe}{mark}.safetensors",
            f"{safe}.safetensors.index{mark}.json",
            f"{pickled}{mark}.bin",
        ):
            if found := repository.find(f"{part}/{file}"):
                if found.suffix != ".json":
                    recognize(found)
                return variant
    raise XpucError(f"the {part} of {repository} has no weights, plain or in the variant fp16", _AGAIN)


def _explain(error: Exception, repository: Repository, part: str) -> XpucError:
    return XpucError(
        f"cannot load the {part} of {repository}: {summary_of(error)}", "check that diffusers loads the model"
    )


@contextmanager
def _without_bars(logging: Any) -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
