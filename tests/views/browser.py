"""A real Chromium that may reach nothing but this machine."""

import io
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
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
def opened(browser, view, name, address="", **context):
    """A saved view, or a report's path. It must raise no error, fetch nothing, and fit a narrow window.

    With LUMOS_MI_SCREENSHOTS set to a folder, it is photographed there, wide and narrow.
    """
    if not isinstance(path := view, Path):
        view.save(path := Path(f"{name}.html"))
    page, problems = browser.new_page(viewport={"width": 1200, "height": 800}, **context), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request))
    page.goto(path.resolve().as_uri() + address)
    page.wait_for_function("!document.querySelector('[data-view]:empty')")
    yield page
    for width, theme in ((1200, "light"), (400, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        assert page.evaluate(
            "[...document.querySelectorAll('.lumos')].every((own) => own.scrollWidth <= own.clientWidth)"
        )
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        if folder := os.environ.get("LUMOS_MI_SCREENSHOTS"):
            page.locator(".lumos").first.screenshot(path=f"{folder}/{name}-{width}.png")
    assert problems == [] and page.title() != "ran"
    page.close()


def downloaded(page, control):
    """The file that a click on a button or a link gives."""
    page.wait_for_timeout(125)  # Chromium silently drops a page's eleventh download in a second.
    with page.expect_download() as arriving:
        control.click()
    return Path(arriving.value.path()).read_bytes()


def listed(page, view):
    """All the rows that a view now lists, from its CSV. The first of them must be those on the screen."""
    rows = pd.read_csv(io.BytesIO(downloaded(page, view.get_by_role("button", name="CSV"))))
    shown = cells(view.locator(".list, .detail"))
    assert len(shown) == min(len(rows), 25) or len(shown) == len(rows)
    for line, row in zip(shown, rows.itertuples(index=False), strict=False):
        for text, value in zip(line, row, strict=False):
            assert isinstance(value, str | bool) or pd.isna(value) or abs(number(text) - value) < 0.006
    return rows


def number(text):
    return float(text.split()[0].rstrip("%,").replace(",", ""))


def cells(locator):
    """The text of a table's body."""
    return locator.locator("tbody tr").evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    )


def terms(locator):
    return dict(zip(*(locator.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
