"""Opens pages in headless Chromium and records console errors and network requests, which must not occur."""

import shutil
from contextlib import contextmanager

import pytest

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 800}

_CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright: pip install playwright")
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not executable:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGS)
        yield browser
        browser.close()


class BrowserTab:
    """A browser tab shared by many tests, since opening one takes longer than most tests."""

    def __init__(self, browser):
        self._page = page = browser.new_page(offline=True)
        self._errors = []
        page.on("console", lambda message: message.type == "error" and self._errors.append(message.text))
        page.on("pageerror", lambda error: self._errors.append(str(error)))
        page.on(
            "request", lambda request: request.is_navigation_request() or self._errors.append(request.url)
        )

    def open_page(self, path, fragment="", size=DESKTOP, color_scheme="light"):
        if self._page.url.startswith("file:"):
            self._page.evaluate("localStorage.clear()")
        self._page.goto("about:blank")
        self._page.set_viewport_size(size)
        self._page.emulate_media(color_scheme=color_scheme)
        self._page.goto(path.resolve().as_uri() + fragment)
        return self._page

    def pop_errors(self):
        """Return and clear the errors and requests recorded since the last call."""
        errors, self._errors = self._errors, []
        return errors

    def wait_until(self, expression):
        """Poll the JavaScript `expression`. Playwright's own wait needs `eval`, which the pages forbid."""
        for _ in range(300):
            if self._page.evaluate(expression):
                return
            self._page.wait_for_timeout(50)
        pytest.fail(f"Timed out waiting for the expression: {expression}")


def is_in_viewport(locator):
    """Return whether the center of `locator` is on screen and neither covered nor clipped."""
    return locator.evaluate("""(node) => {
        const box = node.getClientRects()[0];
        const topmost = box && document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        return node.contains(topmost ?? null);
    }""")


def find_clipped_text(page, selector):
    """Return the text of each element under `selector` that overflows its box or the viewport."""
    return page.locator(f"{selector} :not(svg *, select, input)").evaluate_all("""(nodes) => nodes
        .filter((node) => node.getBoundingClientRect().right > innerWidth
            || (getComputedStyle(node).overflowX !== "visible" && node.scrollWidth > node.clientWidth))
        .map((node) => node.textContent.trim().slice(0, 40))""")
