"""The .xpu file. `artifact` is the way in.

What it says: `manifest`, with `sizes`, `symbols`, `dtypes` and `seeds`.
How it is stored and checked: `archive`, `schema`, `versions`, `validation` and `spirv`.
Its weights: `weights`, `weight_store`, `quantization` and `safetensors`.
Users' tensors: `tensors` in memory, and `arrays` in files.
"""
