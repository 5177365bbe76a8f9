"""What is public is so on purpose, and changes only on purpose."""

import inspect

import pytest

from scripts import public_interface


def test_the_interface_is_the_listed_one():
    """A released line may only gain optional arguments. Then run `python -m scripts.public_interface`."""
    assert public_interface.render().splitlines() == public_interface.LISTING.read_text().splitlines()


@pytest.mark.parametrize("module", public_interface.public_modules(), ids=lambda module: module.__name__)
def test_a_public_module_lists_what_it_defines(module):
    defined = {name for name, value in vars(module).items() if inspect.getmodule(value) is module}
    assert {name for name in defined if not name.startswith("_")} <= set(getattr(module, "__all__", []))
