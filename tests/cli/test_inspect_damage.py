from pathlib import Path

import pytest

from tests.runtime.models import affine


@pytest.mark.parametrize("external", [False, True])
def test_damaged_weights_are_not_passed_over(cli, external):
    artifact = affine()
    artifact.save("model.xpu", external_weights=external)
    cli("inspect model.xpu")
    file, bias = Path("model.xpu.safetensors" if external else "model.xpu"), artifact.weights["bias"]
    file.write_bytes(file.read_bytes().replace(bias.tobytes(), (bias + 1).tobytes()))
    assert f"{file} is damaged" in cli("inspect model.xpu", status=1).stderr
