"""Hugging Face folders and hub names."""
