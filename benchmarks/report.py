"""Rewrites benchmarks/results.md, and the headline rows and chart of docs/performance.md, from results.json."""

import itertools
import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

Row = dict[str, Any]

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).resolve().parents[1] / "docs"
HEADING = (
    "# Benchmark results\n\n`python -m benchmarks.report` writes this page from `results.json`. "
    "[Performance](../docs/performance.md) has the method and explains the columns.\n\n"
)
BEGIN, END = "<!-- begin: python -m benchmarks.report -->\n", "<!-- end -->\n"


def by_case(rows: list[Row]) -> dict[str, dict[str, Row]]:
    cases = itertools.groupby(rows, lambda row: row["case"])
    return {case: {row["contender"]: row for row in group} for case, group in cases}


def best_peer(contenders: dict[str, Row]) -> Row | None:
    peers = [row for name, row in contenders.items() if name != "floor" and not name.startswith("torchweld")]
    return min((row for row in peers if "step_ms" in row), key=lambda row: row["step_ms"], default=None)


def table(group: str, results: Row) -> str:
    versions = "".join(f", {peer} {version}" for peer, version in results["versions"].items())
    lines = [
        f"## `{group}`\n",
        f"{results['card']}, torch {results['torch']}{versions}. Ceilings in that run: "
        f"{results['gemm_tflops']} TFLOP/s and {results['copy_tb_per_s']} TB/s.\n",
        "| Case | Contender | Forward, ms | Step, ms | Step / torchweld's | Spread | Peak MiB | Error |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for case, contenders in by_case(results["rows"]).items():
        for index, (name, row) in enumerate(sorted(contenders.items(), key=lambda item: item[0] == "floor")):
            cells = ["failed"]
            if "step_ms" in row:
                ratio = row["step_ms"] / contenders["torchweld"]["step_ms"]
                cells = [f"{row['forward_ms']:.3f}", f"{row['step_ms']:.3f}", f"{ratio:.2f}"]
            if "spread" in row:
                cells += [f"{row['spread']:.1%}", str(row["peak_mib"]), f"{row['error']:.4f}"]
            cells += [""] * (6 - len(cells))
            lines.append("| " + " | ".join(["" if index else case, name, *cells]) + " |")
    return "\n".join(lines) + "\n"


def headlines(results: dict[str, Row]) -> str:
    """A row for the first case of each group."""
    lines = ["| Op | Case | Card | Step, ms | Floor, ms | Fastest peer | Speed |", "|---|---|---|--:|--:|---|--:|"]
    for group, of_group in results.items():
        case, contenders = next(iter(by_case(of_group["rows"]).items()))
        ours, floor = (contenders[name]["step_ms"] for name in ("torchweld", "floor"))
        peer = best_peer(contenders)
        versus = [peer["contender"], f"{peer['step_ms'] / ours:.2f}x"] if peer else ["none timed", ""]
        cells = [f"`{group}`", case, of_group["card"].removeprefix("NVIDIA "), f"{ours:.3f}", f"{floor:.3f}", *versus]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines) + "\n"


def chart(results: dict[str, Row]) -> str:
    """A bar for each case: the best peer's step time over ours."""
    bars = [
        (f"{group}  {case}", peer["contender"], peer["step_ms"] / contenders["torchweld"]["step_ms"])
        for group, of_group in results.items()
        for case, contenders in by_case(of_group["rows"]).items()
        if (peer := best_peer(contenders))
    ]
    left, unit, line, top = 400, 100, 20, 36
    width, height = left + round(unit * max(ratio for *_, ratio in bars)) + 170, top + line * len(bars) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speed of a step over the fastest peer that was timed</text>',
    ]
    for index, (label, peer_name, ratio) in enumerate(bars):
        y = top + line * index
        parts += [
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{unit * ratio:.0f}" height="15" fill="#2a6f97"/>',
            f'<text x="{left + unit * max(ratio, 1) + 6:.0f}" y="{y + 12}">{ratio:.2f}x {escape(peer_name)}</text>',
        ]
    parts.append(f'<path d="M{left + unit} {top - 4}V{height - 6}" stroke="#e07a1f" stroke-dasharray="3"/></svg>\n')
    return "\n".join(parts)


def render() -> dict[Path, str]:
    results = dict(sorted(json.loads(RESULTS.read_text()).items()))
    page = (DOCS / "performance.md").read_text()
    tables = "\n".join(table(group, of_group) for group, of_group in results.items())
    before, after = page.partition(BEGIN)[0], page.partition(END)[2]
    return {
        RESULTS.with_suffix(".md"): HEADING + tables,
        DOCS / "performance.md": before + BEGIN + headlines(results) + END + after,
        DOCS / "performance.svg": chart(results),
    }


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
