"""The published JSON Schema says what the reader does."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from jsonschema import Draft202012Validator

from tests.format.fuzz.mutations import fuzzed, spoiled_json
from tests.format.json_schema import PUBLISHED, derive, ref
from tests.helpers.archives import members_of
from tests.runtime.models import branching
from xpuc import Artifact
from xpuc.format.manifest import FORMAT_VERSION, Manifest
from xpuc.format.schema import decode, encode

RELEASED = Path(__file__).parents[1] / "released"
SCHEMA = json.loads(PUBLISHED.read_text())
DEFINITIONS = {
    "manifest.json": "Manifest",
    "checksums.json": "Checksums",
    "language.json": "Language",
    "training.json": "Training",
    "debug.json": "DebugInfo",
}


def test_it_is_that_of_the_classes():
    Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(json.dumps(derive())) == SCHEMA, "run `python -m tests.format.json_schema`"


@pytest.mark.parametrize("name", ["dynamic", "quantized", "matrix", "language", "training", "control"])
def test_real_artifacts_follow_it(tmp_path, name):
    Artifact.load(RELEASED / "format-2" / f"{name}.xpu").save(tmp_path / "saved.xpu")
    checked = set()
    for member, content in members_of(tmp_path / "saved.xpu").items():
        if definition := DEFINITIONS.get(Path(member).name):
            Draft202012Validator(SCHEMA | ref(definition)).validate(json.loads(content))
            checked.add(definition)
    assert checked - {name.title()} == {"Manifest", "Checksums", "DebugInfo"}
    assert (name.title() in checked) == (name in ("language", "training"))


@fuzzed
@given(text=spoiled_json(json.dumps(encode(branching().manifest) | {"format_version": FORMAT_VERSION})))
def test_it_accepts_the_manifests_that_the_reader_decodes(text):
    document = json.loads(text) | {"format_version": FORMAT_VERSION}
    try:
        decode(Manifest, document, "manifest")
    except ValueError as error:
        # A schema cannot bound a size's value, nor tell 1e300 from an integer.
        if "could exceed" not in str(error) and b"1e+300" not in text and b"ud800" not in text:
            assert not Draft202012Validator(SCHEMA).is_valid(document), error
    else:
        Draft202012Validator(SCHEMA).validate(document)
