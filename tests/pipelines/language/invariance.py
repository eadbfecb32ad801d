"""The check that a text's logits have the same bits among others as alone."""

import numpy as np

from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.stepper import Query


def logits_of(decoder, texts, steps):
    """For each text, those after its prompt and after each of its last `steps` tokens."""
    queries = [Query(text[:-steps], prompt_length=len(text) - steps) for text in texts]
    found = [decoder.answer(queries)]
    for _ in range(steps):
        pairs = zip(texts, queries, strict=True)
        queries = [Query(text[: len(q.tokens) + 1], q.path, None, q.prompt_length) for text, q in pairs]
        found.append(decoder.answer(queries))
    return np.stack(found, 1)


def assert_invariant(model, lengths, steps=3):
    """All the texts begin alike, so each also finds keys that another's prefill made."""
    random = np.random.default_rng(0)
    start = random.integers(256, size=9).tolist()
    texts = [(start + random.integers(256, size=length).tolist())[:length] for length in lengths]
    alone = np.concatenate([logits_of(Decoder(model, max(lengths)), [text], steps) for text in texts])
    assert np.ptp(alone, axis=-1).all()
    for count in (len(texts), 2):
        together = logits_of(Decoder(model, max(lengths)), texts[:count], steps)
        np.testing.assert_array_equal(together, alone[:count])
