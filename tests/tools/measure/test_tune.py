import json

import pytest
import torch

import xpuc
from tests.helpers.eager import assert_matches_eager
from xpuc.tools.measure import tune

torch.manual_seed(0)
MODEL, X = torch.nn.Linear(300, 200), torch.randn(70, 300)


def test_the_winner_is_stored_beside_other_targets_and_compiled_in(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(tune, "_SAMPLING_SECONDS", 0)
    path, file = tmp_path / "model.xpu", tmp_path / "model.tuning.json"
    xpuc.compile(MODEL, (X,), targets=["cpu"], tunable=True).save(path)
    file.write_text(json.dumps({"tuning_version": 1, "tiles": {"other": {"dg2": "kept"}}}))
    (timing,) = json.loads(cli(["tune", str(path), "--device=cpu", "--json"]).stdout)
    problem, seconds = timing["problem"], timing["seconds"]
    tiles = {"other": {"dg2": "kept"}, problem: {"cpu": min(seconds, key=seconds.get)}}
    assert len(seconds) > 3 and json.loads(file.read_text())["tiles"] == tiles

    tile = list(seconds)[-1]
    file.write_text(json.dumps({"tuning_version": 1, "tiles": {problem: {"cpu": tile}}}))
    (variant,) = assert_matches_eager(MODEL, X, targets=["cpu"], tuning=file).manifest.variants
    assert variant.kernels[-1].schedule == f"GEMM {tile}" and not variant.trials


def test_an_artifact_without_trials_says_how_to_get_them(cli, classifier, tmp_path):
    result = cli(["tune", classifier, "--device=cpu", "-o", str(tmp_path / "out.json")], status=1)
    assert "--tunable" in result.stderr and not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"tuning_version": 1, "tiles": {"a": 1}}', '{"tuning_version": 3}']
)
def test_what_is_no_tuning_file_is_refused(text, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(xpuc.XpucError, match=r"bad\.json (is not a tuning file|was written by a newer)"):
        xpuc.compile(MODEL, (X,), tuning=tmp_path / "bad.json")
