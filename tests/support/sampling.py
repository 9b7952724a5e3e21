"""`make test` tries a sample of the real clients, and `make matrix` the rest."""

import pytest


def sampled(names, *quick):
    """Parameters, all but the quick ones marked slow."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
