import threading

import pytest

from tests.helpers.shared_artifacts import compiled_once
from tests.pipelines.embedding.folders import compiled_embedder
from tests.pipelines.language.families import build, byte_tokenizer
from tests.serving.servers import CONTEXT, in_thread
from xpuc.pipelines.decoding.decoder import Decoder


@pytest.fixture(scope="session")
def chat_file(run_folder):
    def model(folder):
        return build("llama", num_hidden_layers=1, max_position_embeddings=CONTEXT)

    return compiled_once(run_folder, "chat", model, tokenizer=byte_tokenizer())


@pytest.fixture(scope="session")
def embedder_file(run_folder):
    return compiled_embedder(run_folder)


@pytest.fixture(scope="module")
def server(chat_file):
    with in_thread(chat_file) as server:
        yield server


@pytest.fixture
def steps(monkeypatch):
    """A semaphore, of which each step of a language model takes one. It starts at 0."""
    allowed, advance = threading.Semaphore(0), Decoder.advance

    def when_allowed(self, queries):
        assert allowed.acquire(timeout=60)
        advance(self, queries)

    monkeypatch.setattr(Decoder, "advance", when_allowed)
    yield allowed
    allowed.release(10**4)
