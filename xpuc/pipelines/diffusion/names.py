"""The names of an image generator's entry points and tokenizers."""

ENCODE, STEP, NATIVE_STEP, DECODE, CHECK = "encode", "step", "native_step", "decode_image", "check"
"""The entry points. `NATIVE_STEP` is `STEP` at the size that the model was trained for, with tiles for it."""


def tokenizer_member(encoder: int) -> str:
    return f"tokenizer-{encoder + 1}.json"
