"""Generating text with a compiled language model. Only this needs the extra `generate`."""

from xpuc.pipelines.language.model import LanguageModel, PromptTooLongError, load_language_model

__all__ = ["LanguageModel", "PromptTooLongError", "load_language_model"]
