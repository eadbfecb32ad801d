"""Drawing images from text: the denoising loop, and the schedulers' coefficients for it."""

from xpuc.pipelines.diffusion.model import FlaggedImageError, ImageGenerator, load_image_generator

__all__ = ["FlaggedImageError", "ImageGenerator", "load_image_generator"]
