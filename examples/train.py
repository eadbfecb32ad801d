"""Train a small convolutional network to tell which way stripes run.

python examples/train.py
torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import math
import os

import torch
from torch import nn

import xpuc
from xpuc.torch.distributed import DataParallel

EPOCHS, BATCH = 3, 32


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of stripes at one of four angles, and the angle's number."""
    labels = torch.randint(4, (count,))
    angles, places = labels[:, None, None] * torch.pi / 4, torch.arange(16)
    waves = torch.sin(places * angles.cos() + places[:, None] * angles.sin() + 7 * torch.rand(count, 1, 1))
    return (waves + torch.randn_like(waves)).unsqueeze(1), labels


rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(rank)
images, labels = stripes(1000)
test_images, test_labels = stripes(200)

features = [nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, EPOCHS * math.ceil(len(images) / BATCH))

artifact = xpuc.compile_training(
    model, nn.CrossEntropyLoss(), optimizer, (images[:BATCH],), labels[:BATCH], data_parallel=ranks > 1
)
with DataParallel(artifact) if ranks > 1 else xpuc.load_compiled(artifact) as step:
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            loss = step(images[rows], labels[rows], param_groups=optimizer.param_groups)
            optimizer.step()  # It has no gradients, and only tells the scheduler that a step was taken.
            scheduler.step()
        accuracy = (step.evaluate(test_images).argmax(1) == test_labels).float().mean()
        print(f"rank {rank}, epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.1%}")
    model.load_state_dict({name: torch.as_tensor(value) for name, value in step.state_dict().items()})

accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
print(f"rank {rank}, the trained weights in PyTorch: accuracy {accuracy:.1%}")
