"""A real browser, for those who have one. It opens only the reports that these tests write."""

import os
import shutil

import pytest

_BROWSERS = "chromium", "chromium-browser", "google-chrome", "chrome", "msedge"


@pytest.fixture(scope="package")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason='needs: pip install ".[browser]"')
    names = [name] if (name := os.getenv("LATENTPREP_BROWSER")) else _BROWSERS
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"found no {' or '.join(names)}: set LATENTPREP_BROWSER to Chromium's path")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Open a report in a fresh profile. An error or a use of the network fails the test."""
    problems, contexts = [], []

    def open_page(folder, query="", *, width=1300, before=None, **options):
        context = browser.new_context(viewport={"width": width, "height": 800}, **options)
        contexts.append(context)
        context.on("weberror", lambda event: problems.append(event.error))
        context.on("console", lambda line: line.type == "error" and problems.append(line.text))
        context.on("request", lambda ask: ask.url.startswith("http") and problems.append(ask.url))
        if before:
            context.add_init_script(before)
        page = context.new_page()
        page.goto((folder / "report/index.html").as_uri() + query)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
