"""The reports of `xpuc bench`, `profile` and `tune` as text."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from xpuc.support.wording import count, format_bytes, format_table, format_time, list_some
from xpuc.tools.measure.timing import Row
from xpuc.tools.measure.tune import TileTimes

_PROFILE_COLUMNS = ("kernel", "launches", "time", "share", "GFLOP/s", "GB/s", "operators")


def format_bench(report: dict[str, Any]) -> str:
    latency = ", ".join(f"{name} {format_time(1e3 * value)}" for name, value in report["latency_ms"].items())
    memory = {"on the device": report["peak_device_bytes"], "resident on the host": report["peak_host_bytes"]}
    peaks = [f"{format_bytes(nbytes)} {where}" for where, nbytes in memory.items() if nbytes is not None]
    return format_table(
        [
            *_heading(report),
            ("latency", latency),
            (
                "throughput",
                f"{report['calls_per_second']:,.1f} calls/s, over {count(report['calls'], 'call')}",
            ),
            *(_generation(report["generation"]) if "generation" in report else ()),
            ("load", format_time(1e3 * report["load_ms"])),
            ("peak memory", ", ".join(peaks)),
        ]
    )


def _generation(report: dict[str, Any]) -> list[tuple[str, str]]:
    users = f" of each of {report['users']} users together" * (report["users"] > 1)
    prompt, new = (count(report[key], "token") + users for key in ("prompt_tokens", "new_tokens"))
    return [
        ("prefill", f"{report['prefill_tokens_per_second']:,.1f} tokens/s, over {prompt}"),
        ("first token", format_time(1e3 * report["first_token_ms"])),
        ("decoding", f"{report['decode_tokens_per_second']:,.1f} tokens/s, over {new}"),
    ]


def format_profile(report: dict[str, Any]) -> str:
    return _format_times(report) if "launches" in report else _format_counts(report)


def format_tuning(problems: Iterable[TileTimes]) -> str:
    rows = [("problem", "as compiled", "best", "tile")]
    for each in problems:
        own, best = next(iter(each.seconds.values())), each.seconds[each.best]
        rows.append((each.problem, format_time(1e6 * own), format_time(1e6 * best), each.best))
    return format_table(rows)


def _format_times(report: dict[str, Any]) -> str:
    ceilings, total = report["ceilings"], report["kernels_us"]
    launches = count(len(report["launches"]), "launch", "launches")
    summary = [
        *_heading(report),
        ("time", f"{format_time(total)} in {launches}, of a call of {format_time(report['call_us'])}"),
        ("ceilings", f"{ceilings['gflops']:,.0f} GFLOP/s in float32, {ceilings['gbps']:,.1f} GB/s"),
    ]
    rows = [_format_kernel(row, total) for row in report["kernels"]]
    return f"{format_table(summary)}\n\n{format_table([_PROFILE_COLUMNS, *rows])}"


def _format_counts(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    kinds = sorted({kind for row in kernels for kind, nbytes in row["bytes"].items() if nbytes})
    instructions, dpas = (sum(row[key] for row in kernels) for key in ("instructions", "dpas"))
    summary = [
        *_heading(report),
        (
            "counts",
            f"{instructions:,} instructions, {dpas:,} of them dpas; loads and stores are in bytes",
        ),
    ]
    rows = [
        (
            PurePosixPath(row["kernel"]).stem,
            row["launches"],
            *(
                f"{n:,}" if n else "-"
                for n in (row["instructions"], row["dpas"], *map(row["bytes"].get, kinds))
            ),
            _format_operators(row),
        )
        for row in kernels
    ]
    columns = ("kernel", "launches", "instructions", "dpas", *kinds, "operators")
    return f"{format_table(summary)}\n\n{format_table([columns, *rows])}"


def _format_operators(row: Row) -> str:
    return list_some((name.removeprefix("aten.") for name in row["operators"]), limit=5)


def _format_kernel(row: Row, total: float) -> tuple[object, ...]:
    return (
        PurePosixPath(row["kernel"]).stem,
        row["launches"],
        format_time(row["time_us"]),
        f"{row['time_us'] / total:.1%}" if total else "-",
        _format_rate(row["gflops"], row["compute_share"]),
        _format_rate(row["gbps"], row["bandwidth_share"]),
        _format_operators(row),
    )


def _format_rate(rate: float | None, share: float | None) -> str:
    if not rate:
        return "-"
    return f"{rate:,.1f}" + ("" if share is None else f" ({share:.0%})")


def _heading(report: dict[str, Any]) -> list[tuple[str, str]]:
    inputs = [f"{each['name']}: {each['dtype']}{each['shape']}" for each in report["inputs"]]
    return [
        ("device", f"{report['device']} ({report['device_name']}), target {report['target']}"),
        ("call", f"{report['entry']}({list_some(inputs)})"),
    ]
