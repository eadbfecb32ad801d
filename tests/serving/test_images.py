import base64
import io

import numpy as np
import openai
import pytest
from openai.types import ImagesResponse
from PIL import Image

from tests.helpers.diffusion import tiny_pipeline
from tests.helpers.shared_artifacts import compiled_once
from tests.serving.servers import in_thread
from tests.serving.test_server import post_and_hold

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(run_folder):
    with in_thread(compiled_once(run_folder, "painter", lambda folder: tiny_pipeline())) as server:
        yield server


def images(server, **options):
    answer = ImagesResponse.model_validate(server.client.images.generate(prompt="a cat", **options).to_dict())
    return [Image.open(io.BytesIO(base64.b64decode(each.b64_json))) for each in answer.data]


def test_images_are_those_of_generate(server):
    extra = {"steps": 3, "guidance": 2, "negative_prompt": "dog"}
    found = images(server, n=2, size="24x16", response_format="b64_json", extra_body=extra | {"seed": 7})
    assert [each.format for each in found] == ["PNG", "PNG"]
    for seed, image in enumerate(found, 7):
        wanted = server.models["painter"].generate("a cat", height=16, width=24, seed=seed, **extra)
        np.testing.assert_array_equal(np.asarray(image), wanted)


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_other_formats_at_the_models_own_size(server, kind):
    (image,) = images(server, model="painter", output_format=kind, extra_body={"steps": 2})
    assert (image.format, image.size) == (kind.upper(), (16, 16))


@pytest.mark.parametrize(
    "fields",
    [{"size": "4096x4096"}, {"size": "17x16"}, {"n": 11}, {"steps": 201}, {"response_format": "url"}],
)
def test_limits(server, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        images(server, extra_body=fields)
    assert [raised.value.param] == list(fields)


def test_drawing_stops_when_the_client_leaves(server):
    request = {"prompt": "a", "n": 10, "steps": 200, "size": "256x256"}
    with post_and_hold(server, "/v1/images/generations", request):
        server.wait_for("xpuc_requests_running", 1)
    server.wait_for("xpuc_requests_running", 0)
    assert server.metric("xpuc_requests_total", status="499") == 1
