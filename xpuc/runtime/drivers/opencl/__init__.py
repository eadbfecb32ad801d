"""OpenCL: the device `cpu`, through Intel's runtime, and any other device that takes SPIR-V."""
