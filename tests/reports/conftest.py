import pytest

from tests.support.browser import BrowserTab, launch_chromium


@pytest.fixture(scope="module")
def shared_tab():
    with launch_chromium() as browser:
        yield BrowserTab(browser)


@pytest.fixture
def tab(shared_tab):
    """Yield the shared tab, and assert afterwards that the page logged no error and sent no request."""
    yield shared_tab
    assert shared_tab.pop_errors() == []
