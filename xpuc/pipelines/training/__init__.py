"""Running the step that `xpuc.compile_training` made, and its checkpoints."""

from xpuc.pipelines.training.model import TrainingModel

__all__ = ["TrainingModel"]
