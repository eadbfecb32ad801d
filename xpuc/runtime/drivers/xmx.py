"""What Level Zero and OpenCL make of an Intel GPU's matrix unit, XMX."""

from xpuc.targets.intel_gpus import family_of, xmx_shape
from xpuc.targets.profiles import MatrixShape


def xmx_shapes(subgroup_sizes: frozenset[int]) -> frozenset[MatrixShape]:
    """Of a GPU that has the unit, whether or not xpuc knows its family.

    `cl_intel_subgroup_matrix_multiply_accumulate` makes it as wide as the device's smallest sub-group.
    """
    return frozenset([xmx_shape(min(subgroup_sizes))] if subgroup_sizes else [])


def xmx_problem(vendor_id: int, device_id: int, driver_version: str) -> str | None:
    family = family_of(vendor_id, device_id)
    return family.xmx_problem("the driver", driver_version) if family else None
