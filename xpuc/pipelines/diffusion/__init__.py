"""To be written."""


def ImageGenerator(*args):
    raise NotImplementedError


def load_image_generator(*args):
    raise NotImplementedError
