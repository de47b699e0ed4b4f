"""A real Chromium that may reach nothing but this machine."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        yield browser
        browser.close()


@contextmanager
def opened(browser, view, name, **context):
    """A saved view, or a report's path. It must raise no error, fetch nothing, and fit a narrow window.

    With LUMOS_MI_SCREENSHOTS set to a folder, it is photographed there, wide and narrow.
    """
    if not isinstance(path := view, Path):
        view.save(path := Path(f"{name}.html"))
    page, problems = browser.new_page(viewport={"width": 1200, "height": 800}, **context), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request))
    page.goto(path.resolve().as_uri())
    page.wait_for_function("!document.querySelector('[data-view]:empty')")
    yield page
    for width, theme in ((1200, "light"), (400, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        assert page.evaluate(
            "[...document.querySelectorAll('.lumos')].every((own) => own.scrollWidth <= own.clientWidth)"
        )
        if folder := os.environ.get("LUMOS_MI_SCREENSHOTS"):
            page.locator(".lumos").first.screenshot(path=f"{folder}/{name}-{width}.png")
    assert problems == [] and page.title() != "ran"
    page.close()


def cells(locator):
    """The text of a table's body."""
    return locator.locator("tbody tr").evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    )


def terms(locator):
    return dict(zip(*(locator.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
