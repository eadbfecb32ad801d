"""The .xpu file. `artifact` is the way in.

What it says: `manifest`, with `sizes`, `symbols`, `dtypes` and `pipelines`.
How it is stored and checked: `archive`, `members`, `schema`, `upgrade`, `validation` and `spirv`.
Its weights: `weights`, `weight_store`, `quantization` and `safetensors`.
Users' tensors: `tensors` in memory, and `arrays` in files.
"""
