"""To be written."""


def load_onnx(*args):
    raise NotImplementedError
