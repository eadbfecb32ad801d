"""To be written."""


def Embedder(*args):
    raise NotImplementedError


def load_embedder(*args):
    raise NotImplementedError
