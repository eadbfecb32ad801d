"""A language model's layers on several devices, from the artifact as it is.

`dataflow` recovers which launch feeds which; `stages` cuts the programs into a part for each device; `model`
chooses where to cut, and calls the parts in turn.
"""
