"""To be written."""


def SpeechRecognizer(*args):
    raise NotImplementedError


def load_speech_recognizer(*args):
    raise NotImplementedError
