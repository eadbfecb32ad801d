"""transformers' Trainer, over a model of peft whose layers are compiled in place."""

import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from tests.pipelines.language.families import build


def history(folder, *, is_compiled, **options):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build("llama", num_hidden_layers=3, use_cache=False), config)
    for layer in model.get_base_model().model.layers if is_compiled else ():
        layer.compile(backend="xpuc", fullgraph=True, options={"device": "cpu"})
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (8, 12))]
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, learning_rate=1e-2, logging_steps=1, max_steps=4, **sizes, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*losses, trainer.evaluate()["eval_loss"]]


@pytest.mark.slow
def test_it_trains_and_evaluates_as_it_does_in_eager(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    counters.clear()
    options = {"gradient_accumulation_steps": 2, "activation_checkpointing": True}
    try:
        found = history(tmp_path, is_compiled=True, **options)
    finally:
        torch._dynamo.reset()
    # Unless they shared, each layer would have one for training and one for evaluation.
    assert counters["stats"]["unique_graphs"] < 3 * 2
    assert len(found) == 5 and found == pytest.approx(history(tmp_path, is_compiled=False, **options), 1e-4)
