"""To be written."""


def load_diffusers(*args):
    return None
