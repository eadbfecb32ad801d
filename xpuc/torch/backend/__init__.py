"""`torch.compile(model, backend="xpuc")`, which finds `compile_graph` by the package's entry point."""

from xpuc.support.extras import importing_compiler

with importing_compiler():
    from xpuc.torch.backend.dynamo import compile_graph

__all__ = ["compile_graph"]
