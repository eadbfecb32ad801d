import threading

import pytest
import transformers
from filelock import FileLock

import xpuc
from tests.pipelines.embedding.folders import save_embedder, save_plain
from tests.pipelines.language.families import build, byte_tokenizer
from tests.serving.servers import CONTEXT, in_thread
from xpuc.pipelines.language.decoder import Decoder


@pytest.fixture(scope="session")
def compiled_once(run_folder):
    """From a model's id and a function that gives its source, to an artifact that the whole run shares."""

    def path_of(name, source, **options):
        (folder := run_folder / "serving").mkdir(exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            if not (path := folder / f"{name}.xpu").exists():
                xpuc.compile(source(folder / name), targets=["cpu"], **options).save(path)
        return path

    return path_of


@pytest.fixture(scope="session")
def chat_file(compiled_once):
    def model(folder):
        return build("llama", num_hidden_layers=1, max_position_embeddings=CONTEXT)

    return compiled_once("chat", model, tokenizer=byte_tokenizer())


@pytest.fixture(scope="session")
def embedder_file(compiled_once):
    return compiled_once("embedder", lambda folder: save_embedder(folder, prompts={"query": "q: "}))


@pytest.fixture(scope="session")
def ranker_file(compiled_once):
    kind = transformers.BertForSequenceClassification
    return compiled_once("ranker", lambda folder: save_plain(folder, kind, num_labels=1))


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
