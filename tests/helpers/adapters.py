"""Seeded LoRA adapters, as peft saves them."""

import copy
import warnings

import peft
import torch


def save_adapter(base, folder, **config):
    """Returns the model with the adapter unmerged. `base` is left as it is."""
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(
            copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config)
        )
        for each in model.parameters():
            if each.requires_grad:
                each.data += 0.1 * torch.randn_like(each)
        model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
