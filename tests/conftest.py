import os
import warnings

import pytest
import torch

import torchweld

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the huge tensors and long repeats")
    parser.addoption("--install", action="store_true", help="also build the package in a clean environment")
    parser.addoption("--draws", type=int, default=150, help="random calls of each op and backend under --full")
    parser.addoption("--op", action="append", help="run only the tests of this folder under csrc/ops")


def pytest_generate_tests(metafunc):
    """A test takes many seeds, because collecting a test for each would take longer than running them."""
    if "further_seeds" in metafunc.fixturenames:
        seeds = range(10, metafunc.config.getoption("draws"))
        batches = [seeds[first : first + 50] for first in range(0, len(seeds), 50)]
        metafunc.parametrize("further_seeds", batches, ids=lambda batch: f"{batch[0]}-{batch[-1]}")


def _parameter(item, name):
    return getattr(item, "callspec", None) and item.callspec.params.get(name)


def _spec_of(item):
    return _parameter(item, "spec") or getattr(item.module, "SPEC", None)


def _sources_of(item):
    spec = _spec_of(item)
    return spec and spec.sources


def _reason_to_skip(item, config):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            return "needs a GPU"
        target = _parameter(item, "target")
        if obstacle := target and target.obstacle(_spec_of(item)):
            return obstacle
    for switch in ("full", "install"):
        if item.get_closest_marker(switch) and not config.getoption(switch):
            return f"runs with --{switch}"
    return None


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("op"):
        items[:] = [item for item in items if _sources_of(item) in chosen]
    for item in items:
        item.user_properties.append(("op", _sources_of(item)))
        if reason := _reason_to_skip(item, config):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seeded():
    """A test's random inputs must not depend on which tests ran before it in the same process."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def no_silent_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", torchweld.BackendWarning)
        warnings.filterwarnings("ignore", ".* is running in float32 ", torchweld.BackendWarning)
        if 90 not in torchweld._library.build_info["archs"]:
            warnings.filterwarnings(
                "ignore", '.*"sm90" was passed over: torchweld was built without', torchweld.BackendWarning
            )
        yield


@pytest.fixture(autouse=True)
def poisoned_allocator(request):
    """Leaves NaN in the GPU allocator's free blocks, so that an element which no kernel writes shows up."""
    if request.node.get_closest_marker("gpu") and not request.node.get_closest_marker("sanitize"):
        blocks = [torch.full((size,), torch.nan, device="cuda") for size in [2**18] * 16 + [2**25]]
        del blocks


@pytest.fixture(autouse=True)
def shared_card():
    """Many processes test on one GPU, so none may keep the cache that a large test left."""
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # A fault would fail every later test of this process, and xdist starts a fresh one.
        raise
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()
