"""A Stable Diffusion pipeline of diffusers as entry points, and its schedulers' settings."""

from xpuc.compiler.diffusion.build import compile_image_generator, is_image_generator

__all__ = ["compile_image_generator", "is_image_generator"]
