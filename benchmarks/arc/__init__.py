"""The kernels that decide speed on Arc, beside OpenVINO's: counted in machine code, or timed on a card.

`jobs` defines the work for both. `counts` and `times` print the two tables, and `loops` has the cost model.
"""
