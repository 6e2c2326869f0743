"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import baseline, in_sglang
from .cases import GRID
from .figures import bytes_per_second, copy_limit, figures, is_steady
from .in_a_layer import TOKENS
from .peers import OURS


def _table(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join([f"## {title}", "", note, "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def _number(value: float | None) -> str:
    return (
        "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    )


def _summary(speed: dict[str, Any]) -> Iterator[list[str]]:
    for case in figures(speed):
        host = dict(speed[case.name]["host_us"])
        ours = host.pop(OURS, None)
        host.pop(baseline.NAME, None)
        speedups = [_number(case.speedups.get(str(tokens))) for tokens in GRID]
        mean = _number(case.mean_speedup()) if case.speedups else ""
        share = f"{case.limit_share:.1%}" if case.limit_share else ""
        new_shape = _number(speed[case.name].get("new_shape_us"))
        yield [case.name, *speedups, mean, share, _number(ours), _number(min(host.values(), default=None)), new_shape]


def _times(speed: dict[str, Any]) -> Iterator[list[str]]:
    for case in figures(speed):
        record = speed[case.name]
        for index, (name, times) in enumerate(record["gpu_us"].items()):
            mean = _number(case.mean_speedup(name)) if name in case.peers and case.ours else ""
            cells = [_number(times.get(str(tokens))) for tokens in GRID]
            yield ["" if index else case.name, name, *cells, mean, _number(record["host_us"].get(name))]


def _speed(speed: dict[str, Any]) -> Iterator[str]:
    if not is_steady(speed):
        yield "**The copy rate varied widely, so the card may have been throttled or shared. Measure again.**\n"
    tokens = [f"{count:,}" for count in GRID]
    note = (
        "The fastest peer's GPU time over ours, by token count: above 1 we are faster. The limit is the run's best "
        f"copy rate, {copy_limit(speed) / 1e12:.2f} TB/s; our share of it is at {tokens[-1]} tokens."
    )
    header = ["Case", *tokens, "Geometric mean", "Of the limit", "Host µs", "Best peer's host µs", "New shape µs"]
    yield _table("Summary", note, header, _summary(speed))
    for name, record in speed.items():
        if record["aligned_twin"] in speed:
            share = bytes_per_second(record, OURS) / bytes_per_second(speed[record["aligned_twin"]], OURS)
            yield f"Unaligned, `{name}` moves bytes at {share:.0%} of the rate of `{record['aligned_twin']}`.\n"
    header = ["Case", "Implementation", *tokens, "Mean over ours", "Host"]
    yield _table("Times", "Microseconds per call, by token count.", header, _times(speed))
    refusals = {
        (name, point.rpartition(" at ")[0]): why.splitlines()[0].replace("|", "/")
        for name, record in speed.items()
        for point, why in record["not_timed"].items()
    }
    if refusals:
        rows = [[*where, why] for where, why in refusals.items()]
        yield _table("Not timed", "These failed their check.", ["Case", "Implementation", "Why"], rows)


def _first_calls(records: dict[str, Any]) -> str:
    rows = []
    for name, record in records.items():
        ours = record["times"].get(OURS, {"cold_s": float("nan"), "warm_s": float("nan")})
        related = (other["times"] for other in records.values() if other["kernel"] == record["kernel"])
        rivals = {
            peer: times for found in related for peer, times in found.items() if peer not in (OURS, baseline.NAME)
        }
        row = [name, _number(ours["cold_s"]), _number(ours["warm_s"] * 1e3), "", "", "", ""]
        if rivals:
            peer, best = min(rivals.items(), key=lambda item: item[1]["cold_s"])
            row[3:] = [
                peer,
                _number(best["cold_s"]),
                _number(best["warm_s"] * 1e3),
                _number(best["cold_s"] / ours["cold_s"]),
            ]
        rows.append(row)
    header = ["Case", "Cold s", "Warm ms", "Quickest peer", "Its cold s", "Its warm ms", "Cold speed-up"]
    return _table("First call", "In a new process. A peer is timed on the first op of each family.", header, rows)


def _accuracy(errors: dict[str, dict[str, float]]) -> str:
    rows = [[f"{int(last):,}", *(f"{error:.2e}" for error in row.values())] for last, row in errors.items()]
    note = "Relative L2 error of `fused_qk_norm_rope` in bfloat16 against float64."
    return _table("Error by position", note, ["Position", *next(iter(errors.values()))], rows)


def _loading(found: dict[str, float]) -> str:
    rows = [
        [f"Prewarm of all {found['variants']} variants, {found['jobs']} jobs", f"{found['prewarm_s']:.1f} s"],
        ["Per variant", f"{found['prewarm_s'] / found['variants']:.3f} s"],
        ["Peak memory of a job", f"{found['job_mb']:.0f} MB"],
        ["Warm load, median", f"{found['load_ms']:.2f} ms"],
        ["The same with 10 times the entries", f"{found['crowded_load_ms']:.2f} ms"],
        ["`import jit_kernel` over `import torch`", f"{found['import_share']:.1%}"],
    ]
    return _table("Loader", "For sm_90.", ["Figure", "Value"], rows)


def _in_a_layer(records: dict[str, Any]) -> str:
    rows = []
    for name, record in records.items():
        ours, *rivals = (each for each in record["1"] if all(each in times for times in record.values()))
        for each in (ours, *rivals):
            # A difference of two noisy times can fall below zero.
            ratios = [max(times[each], 0.01) / max(times[ours], 0.01) for times in record.values()]
            mean = _number(statistics.geometric_mean(ratios)) if each != ours else ""
            rows.append([name * (each == ours), each, *(_number(times[each]) for times in record.values()), mean])
    note = "Microseconds that a call adds after a matrix product, with weights that are not in L2, by token count."
    return _table("Inside a layer", note, ["Case", "Implementation", *map(str, TOKENS), "Mean over ours"], rows)


def _models(records: dict[str, Any]) -> str:
    rows = [
        [
            name * (each == "stock"),
            each,
            *map(_number, (times["ms"], record["stock"]["ms"] / times["ms"], times.get("first_call_s"))),
        ]
        for name, record in records.items()
        for each, times in record.items()
    ]
    note = "Eager steps at real layer shapes. A first call includes `jk.patch` or the compile, with empty caches."
    return _table("Models", note, ["Model", "Implementation", "ms", "Speed-up", "First call, s"], rows)


def _host(records: dict[str, Any]) -> str:
    rivals = list(next(iter(records.values())))
    rows = [[name, *(_number(times[each]) for each in rivals)] for name, times in records.items()]
    return _table("Host time of a layer", "In microseconds.", ["Case", *rivals], rows)


def _in_sglang(records: dict[str, Any]) -> str:
    rows = []
    for name, record in records.items():
        stock = record[in_sglang.STOCK]
        for each, found in record.items():
            pairs = zip(found.get("decode_us", ()), stock["decode_us"], strict=False)
            decode = [f"{_number(time)} ({time / before - 1:+.1%})" for time, before in pairs] or ["", ""]
            error = f"{found['logit_error']:.3f}"
            rows.append([name * (found is stock), each, *decode, _number(found.get("start_s")), error])
    note = "With Triton attention. Caches start empty, but for ours when prewarmed. Logit error is relative to stock."
    header = ["Model", "Run", *(f"Decode graph µs, batch {n}" for n in in_sglang.BATCHES), "Start-up s", "Logit error"]
    return _table("Inside SGLang", note, header, rows)


def _generate(found: dict[str, Any]) -> str:
    rivals = ["patched", "patched, sampled", "patched, transformers' loop", "torch.compile", "generate_batch", "stock"]
    rows, starts = [], []
    for name, record in found.items():
        ms = record["ms"]
        rows.append([name, *(_number(ms.get(each)) for each in rivals), f"{record['weights_ms'] / ms['patched']:.0%}"])
        times = [record["first_result_s"], record["compile_s"], *record["first_token_ms"], record["whole_call_ms"]]
        starts.append([name, *map(_number, times)])
    note = "Milliseconds a token. The share is the time to read the weights at the copy rate, over ours."
    header = ["Case", "First result s", "torch.compile's s", "First token ms", "Without graphs", "Whole call ms"]
    steps = _table("generate()", note, ["Case", *rivals, "Share"], rows)
    return steps + "\n" + _table("The start of generate()", "First results are on empty caches.", header, starts)


def _families(found: dict[str, Any]) -> str:
    rows = []
    for name, record in found.items():
        times = [record["ms"], record["ms_at_16"], record["stock_ms"]]
        times += (
            each for pair in zip(record["first_token_ms"], record["stock_first_token_ms"], strict=True) for each in pair
        )
        rows.append([name, *map(_number, [*times, record.get("first_result_s")])])
    header = [
        "Model",
        "Batch 1",
        "Batch 16",
        "Stock",
        "First token of 32",
        "Stock",
        "Of 512",
        "Stock",
        "First result s",
    ]
    return _table("Model families", "Milliseconds a token of `generate()`, and until its first token.", header, rows)


def _attention(found: dict[str, Any]) -> str:
    rows = [[name, *map(_number, times.values())] for name, times in found.items()]
    return _table("Decode attention", "Microseconds, with a cold L2.", ["Case", *next(iter(found.values()))], rows)


def _own_kernel(found: dict[str, Any]) -> str:
    rows = [
        [name, f"{times['cold_s']:.3f}", _number(times["warm_s"] * 1e3), _number(times["host_us"])]
        for name, times in found.items()
        if isinstance(times, dict)
    ]
    note = f"`jk.autotune` adds {found['autotune_us']:.2f} µs to a call whose key it knows."
    note += f" Of 2²⁴ values, `testing.bench` says: {found['large']}."
    return _table("A kernel from a string", note, ["Implementation", "Cold s", "Warm ms", "Host µs"], rows)


def _any_file(found: dict[str, Any]) -> str:
    first, host = found["first_call"], found["host_us"]
    rows = [[name, f"{times['cold_s']:.3f}", _number(times["warm_s"] * 1e3)] for name, times in first.items()]
    note = f"Cold, ours is {first['load_inline']['cold_s'] / first[OURS]['cold_s']:.0f} times as fast."
    extension = _table("A torch extension's first call", note, ["Implementation", "Cold s", "Warm ms"], rows)
    rows = [[name, _number(time), _number(time / host["Plain arguments"])] for name, time in host.items()]
    return extension + "\n" + _table("Arguments", "Of a repeated launch.", ["Kind", "Host µs", "Ratio"], rows)


def _extensions(found: dict[str, Any]) -> str:
    rows = [
        [
            name,
            *map(_number, (each["ours_s"], each["theirs_s"], each["theirs_s"] and each["theirs_s"] / each["ours_s"])),
        ]
        for name, each in found.items()
    ]
    note = "Seconds to a first result in a new process, beside torch's `load_inline` and `load_jit` with nvcc."
    return _table("Extensions", note, ["Case", "Ours", "With nvcc", "Speed-up"], rows)


def _scales(found: dict[str, float]) -> str:
    rows = [[layout, _number(time)] for layout, time in found.items()]
    return _table("Layouts of scales", "`quantize_fp8` at a new token count.", ["Layout", "Host µs"], rows)


def _emulator(found: dict[str, Any]) -> str:
    rows = [[name, _number(each["seconds"]), _number(each["peak_mb"])] for name, each in found.items()]
    return _table("Emulator", "With bounds and race checks.", ["Case", "Seconds", "Peak MB beside the tensors"], rows)


def _headers(found: dict[str, Any]) -> str:
    rows = [[name, _number(times["first_ms"]), _number(times["further_ms"])] for name, times in found.items()]
    note = "Milliseconds for a warm `load_jit` that has the library on its own include path, and so in its key."
    return _table("Heavy headers", note, ["Library", "First in a process", "Each further variant"], rows)


def _baseline(results: dict[str, Any]) -> str:
    rows, note = [], f"Ours against {results['machine']['baseline']}, in the same processes."
    for name, record in results.get("speed", {}).items():
        if before := record["gpu_us"].get(baseline.NAME):
            ratios = (record["gpu_us"][OURS][key] / before[key] if key in before else None for key in map(str, GRID))
            first = results.get("first-call", {}).get(name, {}).get("times", {})
            cold = first[OURS]["cold_s"] / first[baseline.NAME]["cold_s"] if baseline.NAME in first else None
            host = record["host_us"][OURS] - record["host_us"][baseline.NAME]
            rows.append([name, *(f"{ratio:.3f}" if ratio else "" for ratio in ratios), f"{host:+.2f}", _number(cold)])
    if "baseline_prewarm_s" in (found := results.get("loading", {})):
        ours, before = (found[f"{who}prewarm_s"] / found[f"{who}variants"] for who in ("", "baseline_"))
        note += f" Prewarm takes {ours / before:.2f} of its {before:.3f} s a variant."
    header = ["Case", *(f"GPU time, {count:,}" for count in GRID), "Host µs", "Cold first call"]
    return _table("Against the baseline", f"{note} Times are ratios, and host time a difference.", header, rows)


def markdown(results: dict[str, Any]) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    parts = ["# Benchmark results\n", f"Written by `python -m tools.bench`. {machine}.\n"]
    parts += _speed(results["speed"]) if "speed" in results else []
    parts += [_baseline(results)] if "baseline" in results["machine"] else []
    sections = {
        "layer": _in_a_layer,
        "first-call": _first_calls,
        "own-kernel": _own_kernel,
        "any-file": _any_file,
        "extensions": _extensions,
        "emulator": _emulator,
        "scales": _scales,
        "accuracy": _accuracy,
        "loading": _loading,
        "headers": _headers,
        "host": _host,
        "models": _models,
        "generate": _generate,
        "families": _families,
        "attention": _attention,
        "sglang": _in_sglang,
    }
    return "\n".join(parts + [write(results[name]) for name, write in sections.items() if name in results])
