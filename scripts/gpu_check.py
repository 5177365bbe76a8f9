"""Runs the GPU tests, and records for each op a hash of its sources, and each stage's card and counts.

The record is saved after every stage. With --full, a stage that has already passed on the same sources is not
repeated, so an interrupted run resumes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from scripts.source_digest import source_digests

RECORD = Path(__file__).resolve().parents[1] / "tests/gpu-record.json"
SANITIZERS_AT_ONCE = 10
DRAWS = 2000
NO_TESTS = 5  # pytest's exit status when it has selected none


@dataclass(frozen=True)
class Stage:
    name: str
    marks: str
    sanitizer: str | None = None
    not_for: tuple[str, ...] = ()
    paths: tuple[str, ...] = ("tests",)
    """Collecting the tests takes a good part of a stage's time."""
    shards: int = 1
    """The ops are dealt to so many processes. A sanitizer's finding counts against all ops of its process."""


QUICK = Stage("tests", "gpu and not full")
# A build for 8.0 alone runs on later GPUs through its PTX, and so reaches the branches that only Ampere and Ada take.
BUILT_FOR_80 = Stage("tests of a build for 8.0", QUICK.marks)
# These need most of an 80 GB card, so they run last and alone. Not every op has any.
HUGE = Stage("huge", "gpu and full and xdist_group")
FULL = [
    QUICK,
    Stage("full", "gpu and full and not xdist_group and not draws"),
    Stage(f"{DRAWS} draws", "gpu and draws", paths=("tests/contract/test_draws.py",)),
    # cuBLAS's Hopper kernels fault under racecheck, even in a bare `torch.addmm`.
    Stage("racecheck", "gpu and sanitize", "racecheck", not_for=("linear_loss",), shards=5),
    *(Stage(tool, "gpu and sanitize", tool, shards=3) for tool in ("memcheck", "synccheck")),
    # initcheck does not see what TMA stores. The test that fills fresh memory with NaN covers such ops.
    Stage("initcheck", "gpu and sanitize", "initcheck", not_for=("gated_delta_rule", "linear_loss")),
    HUGE,
]


def run_stage(stage: Stage, ops: list[str]) -> dict[str, dict[str, int]]:
    """The counts of each op."""
    command = [sys.executable, "-m", "pytest", "--quiet", "-rfE", "--tb=short", "--full", "-m", stage.marks]
    command += [f"--draws={DRAWS}", *(f"--op={op}" for op in ops)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if stage.sanitizer:
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        # initcheck must also see PyTorch's kernels, which initialise our inputs.
        only_ours = [] if stage.sanitizer == "initcheck" else ["--kernel-name", "kns=torchweld"]
        sanitizer = ["compute-sanitizer", "--tool", stage.sanitizer, "--error-exitcode", "1", "--print-limit", "10"]
        command = [*sanitizer, *only_ours, *command, "tests/contract", "tests/ops"]
    else:
        command += stage.paths
        if stage != HUGE:
            command += ["--numprocesses", "auto", "--maxprocesses", "14", "--dist", "loadgroup"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        result = subprocess.run([*command, f"--junitxml={report}"], env=environment, capture_output=True, text=True)
        output = result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
        print(f"== {stage.name}: {', '.join(ops)}\n{output}", flush=True)
        return {op: count_outcomes(report, op, result.returncode in (0, NO_TESTS)) for op in ops}


def count_outcomes(report: Path, op: str, clean_exit: bool) -> dict[str, int]:
    counts = Counter(passed=0, failed=0, skipped=0)
    any_failed = False
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
        failed = case.find("failure") is not None or case.find("error") is not None
        any_failed |= failed
        if case.find(f"properties/property[@name='op'][@value='{op}']") is not None:
            counts["failed" if failed else "passed" if case.find("skipped") is None else "skipped"] += 1
    if not clean_exit and not any_failed:  # a crash, or a sanitizer's finding
        counts["failed"] += 1
    return dict(counts)


def has_passed(entry: dict[str, Any], stage: Stage) -> bool:
    counts = entry["stages"].get(stage.name)
    return bool(counts and (counts["passed"] or stage == HUGE) and not counts["failed"])


def print_status(record: dict[str, Any], digests: dict[str, str]) -> None:
    kernels = source_digests("kernels")
    for op, digest in digests.items():
        if not (entry := record.get(op)):
            print(f"{op}: never checked on a GPU")
            continue
        changed = (
            "kernel sources" if entry["kernels"] != kernels[op] else "host code" if entry["sources"] != digest else ""
        )
        stages = ", ".join(f"{name} {n['passed']}/{n['passed'] + n['failed']}" for name, n in entry["stages"].items())
        cards = " and ".join(sorted({stage["card"] for stage in entry["stages"].values()}))
        print(f"{op}: {f'OUT OF DATE, {changed} changed since; ' if changed else ''}on {cards}, {stages}")


def describe_machine(ops: list[str], digests: dict[str, str]) -> dict[str, str]:
    import torch

    from torchweld._library import build_info

    if not torch.cuda.is_available():
        raise SystemExit("gpu-check needs a GPU, and torch finds none.")
    if stale := [op for op in ops if build_info["sources"].get(op) != digests[op]]:
        raise SystemExit(f"The library was built from other sources of {', '.join(stale)}. Build it again.")
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__}


def runs_through_ptx() -> bool:
    import torch

    from torchweld._library import build_info

    return build_info["archs"] == [80] and torch.cuda.get_device_capability() >= (9, 0)


def run_stages(
    stages: list[Stage], ops: list[str], record: dict[str, Any], machine: dict[str, str], resumes: bool
) -> None:
    """Sanitizers keep one core busy each, so they run side by side while pytest has the others."""
    with ThreadPoolExecutor(1) as for_pytest, ThreadPoolExecutor(SANITIZERS_AT_ONCE) as for_sanitizers:
        jobs: dict[Future[dict[str, dict[str, int]]], Stage] = {}
        for stage in stages:
            pending = [op for op in ops if op not in stage.not_for and not (resumes and has_passed(record[op], stage))]
            pool = for_sanitizers if stage.sanitizer else for_pytest
            shards = (pending[first :: stage.shards] for first in range(stage.shards))
            jobs |= {pool.submit(run_stage, stage, shard): stage for shard in shards if shard}
        for job in as_completed(jobs):
            for op, counts in job.result().items():
                record[op]["stages"][jobs[job].name] = machine | counts
            RECORD.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


def main() -> None:
    digests = source_digests()
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"any of {', '.join(digests)}; all by default")
    parser.add_argument("--full", action="store_true", help="add huge tensors, random draws and compute-sanitizer")
    parser.add_argument("--status", action="store_true", help="only compare the record with the sources")
    options = parser.parse_args()
    if unknown := set(options.ops) - set(digests):
        parser.error(f"unknown op {', '.join(sorted(unknown))}")
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    if options.status:
        return print_status(record, digests)
    if options.full and not shutil.which("compute-sanitizer"):
        parser.error("--full needs compute-sanitizer on PATH")

    ops = options.ops or list(digests)
    machine, kernels = describe_machine(ops, digests), source_digests("kernels")
    for op in ops:
        identity = {"sources": digests[op], "kernels": kernels[op]}
        if not identity.items() <= record.get(op, {}).items():
            record[op] = identity | {"stages": {}}

    stages = FULL if options.full else [QUICK]
    if runs_through_ptx():
        if options.full:
            parser.error("--full needs a build for this GPU's own capability")
        stages = [BUILT_FOR_80]
    for together in ([stage for stage in stages if stage != HUGE], [stage for stage in stages if stage == HUGE]):
        run_stages(together, ops, record, machine, resumes=options.full)
    print_status(record, digests)
    sys.exit(not all(has_passed(record[op], stage) for op in ops for stage in stages if op not in stage.not_for))


if __name__ == "__main__":
    main()
