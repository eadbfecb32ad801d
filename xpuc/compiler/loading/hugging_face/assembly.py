"""A model of transformers, from weights of which some are modules that compute them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xpuc.compiler.frontend.coded_weights import attach
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some


def assemble(
    model_class: Any,
    config: Any,
    weights: Mapping[str, Tensor | nn.Module],
    dtype: torch.dtype,
    shown: object,
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its keys. A module among `weights` has a `shape`.

    transformers renames and ties a checkpoint's tensors. So each module is given to it as a stand-in of one
    element, and takes the place of every parameter that ends up with that element.
    """
    modules: dict[str, Any] = {name: each for name, each in weights.items() if isinstance(each, nn.Module)}
    stand_ins = {name: torch.zeros((), dtype=dtype).expand(each.shape) for name, each in modules.items()}
    names = {each.data_ptr(): name for name, each in stand_ins.items()}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict={**weights, **stand_ins}, dtype=dtype, output_loading_info=True
    )
    lost = dict.fromkeys(name for name in modules if name not in report["unexpected_keys"])
    for layer in list(model.modules()):
        for key, parameter in list(layer.named_parameters(recurse=False)):
            if name := names.get(parameter.data_ptr()):
                attach(layer, key, modules[name], dtype)
                lost.pop(name, None)
    if lost:
        raise XpucError(
            f"{shown} has quantized weights that transformers rearranges: {list_some(lost)}",
            "compile the original model, with --quantize",
        )
    return model, report
