"""Vulkan 1.2 and later, with buffer device addresses."""
