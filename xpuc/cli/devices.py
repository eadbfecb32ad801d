"""`xpuc devices`"""

import textwrap

import click

from xpuc.cli.common import Command
from xpuc.runtime.devices import Candidate, find_cpu, list_devices
from xpuc.runtime.drivers import DRIVERS
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes, format_table


@click.command("devices", cls=Command)
def devices_command() -> None:
    """List each driver's devices, or why it has none."""
    for driver in DRIVERS:
        click.echo(driver)
        try:
            devices = list_devices(driver)
        except XpucError as error:
            click.echo(textwrap.indent(f"none: {error}", "  "))
        else:
            cpu = find_cpu(devices)
            click.echo(format_table([_row(device, cpu) for device in devices], indent="  "))


def _row(device: Candidate, cpu: Candidate | None) -> list[str]:
    info = device.info
    names = f"{device.name}, cpu" if cpu is not None and cpu.info == info else device.name
    kind = "processor" if info.kind == "cpu" else "emulator" if info.emulates else f"{info.kind} GPU"
    abilities = [*sorted(info.features), *(["matrix unit"] if info.matrix_shapes else [])]
    return [
        names,
        info.name,
        kind,
        format_bytes(info.memory),
        f"driver {info.driver_version}",
        ", ".join(abilities),
    ]
