"""The names that weights have in a checkpoint of transformers, where they are not the model's own."""

from collections.abc import Mapping
from typing import Any

from xpuc.format.manifest import Manifest


def with_model_names(tensors: Mapping[str, Any], manifest: Manifest) -> Mapping[str, Any]:
    """The tensors, renamed in the way that finds the most weights. A name alone could mean two of them."""
    if not (manifest.saved_names or manifest.base_prefix):
        return tensors
    weights = [(each.name, *each.aliases) for each in manifest.weights if each.persistent]
    own = {name: name for names in weights for name in names}
    prefix = f"{manifest.base_prefix}."
    schemes = [
        {spell(saved): name for name, saved in names.items()}
        for names in (own, own | dict(manifest.saved_names))
        for spell in (str, lambda name: name.removeprefix(prefix), lambda name: prefix + name)
    ]

    def found(scheme: Mapping[str, str]) -> int:
        present = {name for saved, name in scheme.items() if saved in tensors}
        return sum(not present.isdisjoint(names) for names in weights)

    best = max(schemes, key=found)
    if best is schemes[0]:
        return tensors
    # A weight's scales lie beside it, and go with it.
    layers = {saved.rpartition(".")[0]: name.rpartition(".")[0] for saved, name in best.items()}
    others = {}
    for key, tensor in tensors.items():
        layer, dot, last = str(key).rpartition(".")
        if key not in best and (name := layers.get(layer, layer) + dot + last) not in own:
            others[name] = tensor
    return others | {name: tensors[saved] for saved, name in best.items() if saved in tensors}
