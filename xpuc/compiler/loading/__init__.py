"""From a model as people have it, in a file or on the hub, to what the front end takes.

`load.py` is the way in. Nothing is imported here, so that `kinds.py` can refuse a file before PyTorch loads.
"""
