"""On the machine that compiles: writes artifacts, inputs and eager's results to the current folder."""

import numpy as np
import tokenizers
import torch
import transformers
from torch import nn

import xpuc

TARGETS = ["intel-gpu", "vulkan", "cpu"]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8, dtype=torch.bfloat16))

    def forward(self, x):
        return self.total.add_(x) * 2


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 3))
x, labels = torch.randn(4, 8), torch.tensor([0, 2, 1, 2])
np.save("x.npy", x.numpy())
expected = {"labels": labels.numpy(), "logits": model(x).detach().numpy()}

shapes = [{0: torch.export.Dim("batch", min=1, max=64)}]
torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), "model.pt2")
xpuc.compile(Running(), (x[0].bfloat16(),), targets=TARGETS).save("running.xpu", external_weights=True)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
loss_fn = nn.CrossEntropyLoss()
xpuc.compile_training(model, loss_fn, optimizer, (x,), labels, {}, TARGETS).save("train.xpu")
expected["losses"] = []
for _ in range(3):
    optimizer.zero_grad()
    loss = loss_fn(model(x), labels)
    loss.backward()
    optimizer.step()
    expected["losses"].append(loss.item())
np.savez("expected.npz", **expected)

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate("abcdefgh")}, "a"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("writer")
sizes = {"vocab_size": 8, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 1}
writer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
writer.eval().save_pretrained("writer")
tokens = writer.generate(torch.tensor([[1, 2]]), max_new_tokens=4, do_sample=False)
with open("expected.txt", "w") as file:
    file.write(words.decode(tokens[0, 2:].tolist()))
