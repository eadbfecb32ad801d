"""To be written."""


def is_embedder(*args):
    return None


def compile_embedder(*args):
    raise NotImplementedError
