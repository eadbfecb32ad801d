import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import xpuc
from tests.helpers.diffusion import TOKENS, VOCABULARY, drawn_by_diffusers, tiny_pipeline
from xpuc import XpucError
from xpuc.compiler.loading.load import load_model
from xpuc.pipelines.diffusion import FlaggedImageError

PROMPT = "A cat, hat!"


@pytest.fixture(scope="module")
def pipeline():
    return tiny_pipeline(safety_checker=True)


@pytest.fixture(scope="module")
def folder(pipeline, tmp_path_factory):
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("sd"))
    return folder


@pytest.fixture(scope="module")
def path(folder):
    xpuc.compile(folder, targets=["cpu"]).save(path := folder.with_suffix(".xpu"))
    return path


@pytest.fixture(scope="module")
def model(path):
    with xpuc.load_image_generator(path, "cpu") as model:
        yield model


def noise(height=8, width=8):
    return np.random.default_rng(0).standard_normal((1, 4, height, width), np.float32)


def assert_same_image(found, wanted, levels=1):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert wanted.std() > 10
    assert abs(found.astype(int) - wanted).max() <= levels


@pytest.mark.parametrize("size", [(8, 8), (12, 4)])
@pytest.mark.parametrize(("negative", "guidance"), [(None, 7.5), ("a dog", 3), ("a dog", 0)])
def test_it_draws_what_diffusers_does(model, pipeline, size, negative, guidance):
    options = {"negative_prompt": negative, "num_inference_steps": 6, "guidance_scale": guidance}
    wanted = drawn_by_diffusers(pipeline, PROMPT, noise(*size), **options)
    assert_same_image(model.generate(PROMPT, negative, 6, guidance, latents=noise(*size)), wanted)


@pytest.mark.parametrize(
    ("name", "kind"), [("euler", "EulerDiscrete"), ("ddim", "DDIM"), ("dpm++", "DPMSolverMultistep")]
)
def test_a_scheduler_can_be_chosen(model, pipeline, folder, monkeypatch, name, kind):
    scheduler = getattr(diffusers, f"{kind}Scheduler").from_pretrained(
        folder / "scheduler", clip_sample=False
    )
    monkeypatch.setattr(pipeline, "scheduler", scheduler)
    wanted = drawn_by_diffusers(pipeline, PROMPT, noise(), num_inference_steps=4)
    assert_same_image(model.generate(PROMPT, steps=4, latents=noise(), scheduler=name), wanted)


def test_threads_draw_what_each_would_alone_and_one_may_stop(model):
    def stop(done, total):
        raise KeyError(done, total)

    def draw(seed):
        with pytest.raises(KeyError, match="1, 3"):
            model.generate("other", steps=3, scheduler="euler", on_step=stop)
        return model.generate(
            "abcd"[seed], steps=3, width=16 + 8 * seed, seed=seed, scheduler="euler-ancestral"
        )

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(draw, range(4))), list(map(draw, range(4))))
    assert (model.generate("a", steps=1) != model.generate("a", steps=1)).any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "x" * (TOKENS - 1)}, f"the prompt has {TOKENS + 1} tokens, and the text encoder takes"),
        ({"negative_prompt": "x" * 10**7}, "the negative prompt has 10,000,000 characters"),
        ({"prompt": ["a"]}, "the prompt is a list"),
        ({"height": 20}, "the height cannot be 20\nhint: give a multiple of 8 from 8 to 1024"),
        ({"width": 10**9}, "the width cannot be"),
        ({"steps": 0}, "steps cannot be 0"),
        ({"steps": 10**12}, "cannot take 1000000000000 steps"),
        ({"guidance": float("nan")}, "the guidance cannot be nan"),
        ({"seed": -1}, "cannot be a seed"),
        ({"scheduler": "lms"}, "the scheduler 'lms' is unknown\nhint: choose one of ddim"),
        ({"latents": noise(), "height": 24}, r"give \[1, 4, 12, 8\]"),
        ({"latents": noise() * np.inf}, "not finite"),
        ({"latents": np.full_like(noise(), 3e38), "steps": 2}, "values are not finite"),
    ],
)
def test_bad_input_is_refused(model, options, cause):
    with pytest.raises(XpucError, match=cause):
        model.generate(**{"prompt": PROMPT} | options)


@pytest.mark.parametrize(
    ("margin", "care", "is_flagged"), [(-3e-3, 1, True), (3e-3, 1, False), (3e-3, -1, True)]
)
@pytest.mark.sweep(every=3)
def test_the_safety_checker_flags_what_that_of_diffusers_does(path, pipeline, margin, care, is_flagged):
    """Its threshold is set just beside the image's score, so the image must be resized as it is there."""
    checker, latents = pipeline.safety_checker, noise(16, 12)
    image = Image.fromarray(drawn_by_diffusers(pipeline, PROMPT, latents, num_inference_steps=2))
    pixels = pipeline.feature_extractor(image, return_tensors="pt").pixel_values
    embedding = checker.visual_projection(checker.vision_model(pixels)[1])
    score = torch.cosine_similarity(embedding, checker.concept_embeds).detach()
    parts = {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    weights = torch.nn.ModuleDict(parts).state_dict()
    weights["safety_checker.concept_embeds_weights"] = score + margin
    weights["safety_checker.special_care_embeds_weights"] = torch.full((3,), float(care))
    with xpuc.load_image_generator(path, "cpu", weights=weights) as model:
        if is_flagged:
            with pytest.raises(FlaggedImageError):
                model.generate(PROMPT, steps=2, latents=latents)
        else:
            assert_same_image(model.generate(PROMPT, steps=2, latents=latents), np.asarray(image))


@pytest.mark.slow
def test_the_command_writes_the_image(cli, model, path):
    cli(f"draw {path} cat -o out.png --steps 2 --seed 3 --height 24 --device cpu")
    np.testing.assert_array_equal(Image.open("out.png"), model.generate("cat", steps=2, seed=3, height=24))
    assert "not the name of an image" in cli(f"draw {path} cat -o out.npy", status=1).output


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


OLDER_NAMES = {
    "vae": {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"},
    "text_encoder": {r"^(text_model\.)?": "text_model."},
    "safety_checker": {r"^(vision_model\.)+": "vision_model.vision_model."},
}


def test_an_older_folder_in_fp16_is_read(pipeline, tmp_path):
    tiny_pipeline(safety_checker=True).to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    (tmp_path / "tokenizer/tokenizer.json").unlink()
    (tmp_path / "tokenizer/vocab.json").write_text(json.dumps(VOCABULARY))
    (tmp_path / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    edit(tmp_path / "model_index.json", feature_extractor=["transformers", "CLIPFeatureExtractor"])
    for part, renamings in OLDER_NAMES.items():
        (file,) = (tmp_path / part).glob("*.safetensors")
        tensors = load_file(file)
        for new, old in renamings.items():
            tensors = {re.sub(new, old, name): each for name, each in tensors.items()}
        save_file(tensors, file, {"format": "pt"})
    found = load_model(tmp_path).model
    assert found.tokenizer.backend_tokenizer.encode(PROMPT).ids == pipeline.tokenizer(PROMPT).input_ids
    for part in ("unet", *OLDER_NAMES):
        wanted = {name: each.half().float() for name, each in getattr(pipeline, part).state_dict().items()}
        torch.testing.assert_close(dict(getattr(found, part).state_dict()), wanted, atol=0, rtol=0)


def drop_a_weight(file):
    save_file({name: each for name, each in load_file(file).items() if name != "conv_in.bias"}, file)


UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    ("file", "spoil", "cause"),
    [
        (
            "model_index.json",
            lambda f: edit(f, _class_name="FluxPipeline"),
            "a FluxPipeline, is not a pipeline",
        ),
        ("model_index.json", lambda f: edit(f, unet=["own_unet", "Net"]), "own_unet.Net, which is no class"),
        ("model_index.json", lambda f: f.write_text("{"), "not valid JSON"),
        ("tokenizer/tokenizer.json", lambda f: f.unlink(), "no tokenizer.json or merges.txt"),
        ("text_encoder/config.json", lambda f: edit(f, use_attention_mask=True), "use_attention_mask"),
        ("safety_checker/model.safetensors", lambda f: f.unlink(), "the safety_checker .* has no weights"),
        (UNET, lambda f: f.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (UNET, lambda f: f.write_bytes(f.read_bytes()[:-9]), "cut short"),
        (UNET, drop_a_weight, "lacks the weights conv_in.bias"),
    ],
)
def test_a_bad_folder_is_refused(folder, tmp_path, file, spoil, cause):
    spoil(shutil.copytree(folder, tmp_path / "sd") / file)
    with pytest.raises(XpucError, match=cause):
        xpuc.compile(tmp_path / "sd", targets=["cpu"])


def test_a_watermark_is_not_dropped():
    pipeline = tiny_pipeline(xl=True)
    pipeline.watermark = object()
    with pytest.raises(XpucError, match="invisible watermark"):
        xpuc.compile(pipeline, targets=["cpu"])


@pytest.mark.slow
def test_xl_draws_what_diffusers_does():
    """With three more levels, so that sides are rounded as they are halved."""
    pipeline = tiny_pipeline(xl=True)
    blocks = {"down_block_types": ["DownBlock2D"] * 4, "up_block_types": ["UpBlock2D"] * 4}
    pipeline.unet = type(pipeline.unet).from_config(
        pipeline.unet.config, block_out_channels=[8] * 4, **blocks
    )
    pipeline.vae.register_to_config(latents_mean=[0.1, 0.2, 0.3, 0.4], latents_std=[1.0, 2.0, 0.5, 1.5])
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=True)
    with xpuc.load_image_generator(xpuc.compile(pipeline, targets=["cpu"]), "cpu") as model:
        for size, negative in [((8, 8), None), ((12, 20), ""), ((32, 16), "a dog!")]:
            options = {"negative_prompt": negative, "num_inference_steps": 4}
            wanted = drawn_by_diffusers(pipeline, PROMPT, noise(*size), **options)
            assert_same_image(model.generate(PROMPT, negative, 4, latents=noise(*size)), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", None])
def test_in_fp16_the_vae_of_xl_stays_wide(precision):
    """Whether fp16 is asked for, or the pipeline has it."""
    pipeline = tiny_pipeline(xl=True)
    pipeline.vae.decoder.conv_in.weight.data *= 1e4
    wanted = drawn_by_diffusers(pipeline, PROMPT, noise(), num_inference_steps=3)
    artifact = xpuc.compile(
        pipeline if precision else pipeline.to(torch.half), targets=["cpu"], precision=precision
    )
    dtypes = {(each.name.partition(".")[0], each.dtype) for each in artifact.manifest.weights}
    assert ("unet", "float16") in dtypes
    assert ("vae", "float16") not in dtypes
    with xpuc.load_image_generator(artifact, "cpu") as model:
        assert_same_image(model.generate(PROMPT, steps=3, latents=noise()), wanted, levels=4)
