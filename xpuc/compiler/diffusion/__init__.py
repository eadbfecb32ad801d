"""To be written."""


def is_image_generator(*args):
    return None


def compile_image_generator(*args):
    raise NotImplementedError
