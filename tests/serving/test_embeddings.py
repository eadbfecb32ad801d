import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from tests.pipelines.embedding.folders import compiled_ranker
from tests.serving.servers import in_thread

TEXTS = ["A cat.", "", "Far more words than that."]


@pytest.fixture(scope="module")
def server(embedder_file, run_folder):
    with in_thread(embedder_file, compiled_ranker(run_folder)) as server:
        yield server


def vectors(server, **options):
    answer = server.client.embeddings.create(**{"model": "embedder", "input": TEXTS} | options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    CreateEmbeddingResponse.model_validate(answer.to_dict(), strict=True)
    return np.array([each.embedding for each in answer.data], np.float32), answer.usage


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_those_of_encode(server, options):
    found, usage = vectors(server, **options)
    np.testing.assert_array_equal(found, server.models["embedder"].encode(TEXTS))
    assert usage.prompt_tokens == usage.total_tokens == 8 + 3 + 24


def test_one_text_with_a_prompt_and_fewer_dimensions(server):
    found, _ = vectors(server, input="cat", dimensions=4, extra_body={"prompt_name": "query"})
    wanted = server.models["embedder"].encode(["cat"], prompt="Query: ")[:, :4]
    np.testing.assert_allclose(found, wanted / np.linalg.norm(wanted), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": [[1, 2]]}, "send strings"),
        ({"input": []}, ">= 1"),
        ({"input": ["a"] * 2049}, "<= 2048"),
        ({"input": "a" * (2**18 + 1)}, "<= 262144"),
        ({"dimensions": 17}, "from 1 to 16"),
        ({"model": "ranker"}, "of another kind; choose from embedder"),
    ],
)
def test_bad_requests(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        vectors(server, **options)


def test_a_cross_encoder_reranks(server):
    request = {"query": "cats?", "documents": TEXTS, "top_n": 2, "return_documents": True}
    assert server.http.post("/v1/rerank", json=request).json()["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
        for index, score in server.models["ranker"].rank("cats?", TEXTS, 2)
    ]
