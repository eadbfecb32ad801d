"""To be written."""


def load_gguf(*args):
    raise NotImplementedError
