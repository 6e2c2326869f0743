"""Results as pictures."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from .cases import GRID
from .figures import LARGEST, Figures, figures

_OURS, _PEER = "#1f6fb2", "#b8b8b8"


def _bandwidth(cases: list[Figures], axes: Any) -> None:
    rows = range(len(cases))
    ours = [100 * case.limit_share for case in cases]
    peers = [share / case.speedups.get(LARGEST, float("nan")) for share, case in zip(ours, cases, strict=True)]
    axes.barh([row - 0.2 for row in rows], ours, 0.4, color=_OURS, label="jit-kernel")
    axes.barh([row + 0.2 for row in rows], peers, 0.4, color=_PEER, label="fastest peer")
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set(yticks=rows, yticklabels=[case.name for case in cases], ylim=(len(cases) - 0.4, -0.6))
    axes.set_xlabel(f"% of copy bandwidth at {int(LARGEST):,} tokens")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _speedups(cases: list[Figures], axes: Any) -> None:
    grid = [[case.speedups.get(str(tokens), float("nan")) for tokens in GRID] for case in cases]
    axes.imshow(grid, cmap="RdBu", vmin=0.3, vmax=1.7, aspect="auto")
    for row, values in enumerate(grid):
        for column, value in enumerate(values):
            text, color = f"{value:.2f}" if value == value else "no peer", "white" if abs(value - 1) > 0.4 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color=color)
    axes.set(xticks=range(len(GRID)), xticklabels=[f"{tokens:,}" for tokens in GRID], xlabel="tokens")
    axes.set_title("Speed-up over the fastest peer", fontsize=10)


def _errors(errors: dict[str, dict[str, float]], file: Path) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    styles = {"jit-kernel": (_OURS, "o-"), "SGLang": ("#d9822b", "s-"), "rounding": ("black", "--")}
    for name, (color, line) in styles.items():
        if name in next(iter(errors.values())):
            axes.loglog(
                [int(last) for last in errors], [row[name] for row in errors.values()], line, color=color, label=name
            )
    axes.set(xlabel="position", ylabel="relative error against float64", title="fused_qk_norm_rope, bfloat16")
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def _generate(records: dict[str, Any], file: Path, title: str) -> None:
    rivals = {"stock": "#e0e0e0", "generate_batch": _PEER, "torch.compile": "#d9822b", "patched": _OURS}
    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.62 * len(records)), layout="constrained")
    for place, (rival, color) in enumerate(rivals.items()):
        times = {row: record["ms"][rival] for row, record in enumerate(records.values()) if rival in record["ms"]}
        bars = axes.barh(
            [row + (place - 1.5) * 0.22 for row in times], list(times.values()), 0.22, color=color, label=rival
        )
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
    limits = [record["weights_ms"] for record in records.values()]
    axes.scatter(
        limits,
        [row + 0.33 for row in range(len(records))],
        marker="|",
        color="black",
        zorder=3,
        label="reading the weights",
    )
    axes.set(yticks=range(len(records)), yticklabels=list(records), ylim=(len(records) - 0.5, -0.5), xscale="log")
    axes.set_xlabel(f"generate(), milliseconds a token on {title}")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False, fontsize=8)
    figure.savefig(file, dpi=100)


def draw(results: dict[str, Any], folder: Path) -> None:
    plt.switch_backend("agg")
    if cases := [case for case in figures(results.get("speed", {})) if case.limit_share]:
        figure, (left, right) = plt.subplots(
            1, 2, figsize=(11, 1.4 + 0.26 * len(cases)), sharey=True, layout="constrained"
        )
        _speedups(cases, right)
        _bandwidth(cases, left)
        figure.suptitle(f"{results['machine']['GPU']}, bfloat16")
        figure.savefig(folder / "speed.png", dpi=100)
    if "accuracy" in results:
        _errors(results["accuracy"], folder / "error.png")
    if "generate" in results:
        _generate(results["generate"], folder / "generate.png", results["machine"]["GPU"])
