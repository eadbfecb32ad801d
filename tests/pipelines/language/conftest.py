import pytest

import xpuc
from tests.pipelines.language.families import build, byte_tokenizer


@pytest.fixture(scope="session")
def llama():
    return build("llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def llama_artifact(llama):
    return xpuc.compile(llama, tokenizer=byte_tokenizer(), targets=["cpu"])


@pytest.fixture
def speaker(llama_artifact):
    with xpuc.load_language_model(llama_artifact, device="cpu") as loaded:
        yield loaded
