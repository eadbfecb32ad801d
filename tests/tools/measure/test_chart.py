from xml.etree import ElementTree

from benchmarks.chart import draw, read_rows

PAGE = """
| Model | Target |
|---|---|
| another table | `cpu` |

| Where | Work | Measured | Target | Peer |
|---|---|---|---|---|
| CPU | a < b | 2.0x | ≥ 0.5x | eager |
| GPU | `matmul` | 0.2x | ≥ 0.4x | cuBLAS |
| | a call | 25 µs | ≤ 50 µs | |
| GPU | decoding | not measured | ≥ 5x | |

| Afterwards | 1 | 2 | 3 |
"""


def test_bars_show_each_row_against_its_target():
    rows = read_rows(PAGE)
    expected = [("CPU, a < b", 4), ("GPU, matmul", 0.5), ("a call", 2), ("GPU, decoding", None)]
    assert [(row.name, row.margin) for row in rows] == expected
    _, far, short, near = (each.attrib for each in ElementTree.fromstring(draw(rows)).findall("{*}rect"))
    assert far["fill"] == near["fill"] != short["fill"]
    assert float(short["x"]) < float(far["x"]) == float(near["x"])
    assert short["width"] == near["width"] and float(far["width"]) > float(near["width"])
