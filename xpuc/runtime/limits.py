"""Refusing a call whose sizes a kernel could not count."""

from collections.abc import Iterable, Mapping

from xpuc.runtime.binding import format_symbols
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.errors import XpucError
from xpuc.runtime.manifest import Launch
from xpuc.runtime.sizes import DEVICE_LANES, evaluate

INT32 = range(-(2**31), 2**31)


def check_launches(launches: Iterable[Launch], symbols: Mapping[str, int], device: DeviceInfo) -> None:
    for launch in launches:
        for size in launch.scalars + launch.groups:
            if size != DEVICE_LANES and (value := evaluate(size, symbols)) not in INT32:
                raise too_large(symbols, f"a kernel would have to count to {value}, which is past int32")
        if device.max_iterations and (count := evaluate(launch.iterations, symbols)) > device.max_iterations:
            raise XpucError(
                f"the kernel for {', '.join(launch.sources or launch.operators)} may loop {count:,} times, "
                f"and the driver of {device.name} would stop it after {device.max_iterations:,}",
                "use the device `cpu`, or update Mesa to 26.2 or later",
            )


def too_large(symbols: Mapping[str, int], problem: str) -> XpucError:
    where = f" at {format_symbols(symbols)}" if symbols else ""
    return XpucError(f"the inputs are too large{where}: {problem}", "split them over several calls")
