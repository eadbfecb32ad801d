"""To be written."""


def is_text_to_text(*args):
    return None


def compile_text_to_text(*args):
    raise NotImplementedError


def is_speech_recognizer(*args):
    return None


def compile_speech_recognizer(*args):
    raise NotImplementedError
