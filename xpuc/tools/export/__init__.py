"""`xpuc export`: a model as a C library.

`runtime/` is the C that every export shares, and `templates/` the files that carry the model's name. The rest
is generated: `programs.py` writes the entry points as C functions, `tables.py` describes the variants, and
`data.py` lays out the kernels and the weights.
"""

from xpuc.tools.export.folder import Export, export_c

__all__ = ["Export", "export_c"]
