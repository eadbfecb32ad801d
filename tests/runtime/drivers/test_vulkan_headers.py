import re
from pathlib import Path

import pytest

from tests.helpers.headers import assert_matches_headers, compile_c, constants_of, structs_of
from tests.helpers.tools import require
from xpuc.runtime.drivers.vulkan import api, structs

HEADER = "vulkan/vulkan_core.h"


def type_name(struct_name):
    """VkPhysicalDeviceVulkan11Features has the type VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES."""
    words = re.findall(r"KHR|EXT|[A-Z][a-z]+|\d", struct_name.removeprefix("Vk"))
    return "VK_STRUCTURE_TYPE_" + "_".join(words).upper()


@pytest.mark.parametrize("part", ["core", "cooperative matrix"])
def test_declarations_match_the_header(part, monkeypatch):
    extension = part != "core"
    if extension:
        # Debian 12's header is older than the extension.
        monkeypatch.setenv("CPATH", str(Path(__file__).resolve().parents[3] / ".tools" / "include"))
        complaints = compile_c(f"#include <{HEADER}>\nVkCooperativeMatrixPropertiesKHR probe;")
        require(not complaints, "a Vulkan header with VK_KHR_cooperative_matrix")
    layouts = {name: struct for name, struct in structs_of(structs).items() if name.startswith("Vk")}
    constants = constants_of(api, "VK_")
    constants |= {type_name(name): struct.TAG for name, struct in layouts.items() if hasattr(struct, "TAG")}
    assert_matches_headers(
        [HEADER],
        structs={name: struct for name, struct in layouts.items() if name.endswith("KHR") == extension},
        constants={name: value for name, value in constants.items() if name.endswith("KHR") == extension},
    )


def test_a_wrong_layout_is_noticed():
    with pytest.raises(AssertionError, match="sizeof"):
        assert_matches_headers([HEADER], structs={"VkMemoryHeap": structs.VkMemoryType})
