from xml.etree import ElementTree

from benchmarks.chart import Bar, draw, read_bars

PAGE = """
## Inference

| Model | Batch | Speed-up | Speed-up |
|---|---|---|---|
| a < b | 1 | 4.0 | 9 |
| `GEMM` | 32 | 0.5 | 9 |

| Model | Ratio |
|---|---|
| another table | 3 |

### Training

| Model | Speed-up |
|---|---|
| MLP | 2 |
"""


def test_bars_go_right_for_a_win_and_left_for_a_loss():
    sections = read_bars(PAGE)
    assert sections == {
        "Inference": [Bar("a < b", 4), Bar("GEMM, batch 32", 0.5)],
        "Training": [Bar("MLP", 2)],
    }
    _, far, short, near = (each.attrib for each in ElementTree.fromstring(draw(sections)).findall("{*}rect"))
    assert far["fill"] == near["fill"] != short["fill"]
    assert float(short["x"]) < float(far["x"]) == float(near["x"])
    assert short["width"] == near["width"] and float(far["width"]) > float(near["width"])
