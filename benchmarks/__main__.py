"""Times ops on the GPU, and keeps the rows in a JSON file that `python -m benchmarks.report` turns into the docs."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import GROUPS, parse_with_groups
from benchmarks.harness import measure_ceilings, run_case
from benchmarks.peers import versions_of
from benchmarks.report import RESULTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS, help="other groups in this file are kept")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PEER", help="such as fla, which tunes for minutes"
    )
    options = parse_with_groups(parser)

    results: dict[str, Any] = json.loads(options.output.read_text()) if options.output.exists() else {}
    ceilings = measure_ceilings()
    machine = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "gemm_tflops": round(ceilings.flops_per_ms / 1e9),
        "copy_tb_per_s": round(ceilings.bytes_per_ms / 1e9, 2),
    }
    print(machine)
    for group in options.groups or GROUPS:
        rows = []
        for case in GROUPS[group]():
            for row in run_case(case, ceilings, lambda name: name not in options.skip):
                print(group, *row.values(), sep=" | ", flush=True)
                rows.append(row)
        results[group] = machine | {"versions": versions_of(row["contender"] for row in rows), "rows": rows}
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
