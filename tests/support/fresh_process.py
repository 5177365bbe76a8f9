"""Runs code in a process that has not used the GPU. It is forked from one that has already imported the registry."""

import multiprocessing
import os

import torch

from tests.registry import SPECS
from tests.support.spec import Maker


def _with_errors_in(path, function, arguments):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 2)
    function(*arguments)


def run_in_fresh_process(function, *arguments, errors):
    """Gives the exit code. The standard error, with the GPU's messages, goes to the file `errors`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    process = context.Process(target=_with_errors_in, args=(errors, function, arguments), daemon=True)
    process.start()
    process.join(120)
    assert not process.is_alive()
    return process.exitcode


def call_with_bad_index(op, name, backend):
    spec = next(spec for spec in SPECS if spec.name == op)
    spec.function(**spec.bad_indices[name][0](Maker("cuda", torch.bfloat16)), backend=backend)
    torch.cuda.synchronize()
