"""The passes in the order in which they run, by stage."""

from xpuc.passes.base import Pass
from xpuc.passes.choose_scatters import ChooseScatters
from xpuc.passes.defer_norms import DeferNorms
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.passes.erase_fences import EraseFences
from xpuc.passes.expand_codes import ExpandCodes
from xpuc.passes.expand_fourier import ExpandFourier
from xpuc.passes.expand_scans import ExpandScans
from xpuc.passes.fusion.fuse import Fuse
from xpuc.passes.guard_indices import GuardIndices
from xpuc.passes.hoist import Hoist
from xpuc.passes.layouts import Layouts
from xpuc.passes.legalize_device import LegalizeDevice
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.normalize import Normalize
from xpuc.passes.pack_filters import PackFilters
from xpuc.passes.place_host_ops import PlaceHostOps
from xpuc.passes.plan_memory import PlanMemory
from xpuc.passes.quantize import Quantize
from xpuc.passes.resolve_shapes import ResolveShapes
from xpuc.passes.share_indices import ShareIndices
from xpuc.passes.split_k import SplitK
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.splitting.split_tensors import SplitTensors
from xpuc.passes.widen_halves import WidenHalves

LEGALIZING = (Normalize, ChooseScatters, WidenHalves, EliminateFp64, LegalizeDevice)
"""Leaves only the ops and types that the target can run."""
OPTIMIZING = (
    EraseFences,
    ExpandFourier,
    SplitReductions,
    ResolveShapes,
    ShareIndices,
    GuardIndices,
    ExpandScans,
    LowerPrecision,
    ExpandCodes,
    Quantize,
    DeferNorms,
    SplitK,
    SplitTensors,
    Hoist,
    PackFilters,
    PlaceHostOps,
    Fuse,
)
"""Ends with programs that only call dispatches."""
PLACING = (Layouts, PlanMemory)
"""Decides how and where each tensor lies in memory."""

PASSES: dict[str, type[Pass]] = {each.name: each for each in (*LEGALIZING, *OPTIMIZING, *PLACING)}
