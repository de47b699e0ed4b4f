import pytest

from tests.views.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as own:
        yield own
