import os
import shutil

import pytest
from ui_support import fill, serving

# Chromium would otherwise call home. No name resolves, so only the servers of these tests can be reached.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


# Keeps what is written on each canvas since it was last cleared, so that a test can read the axes.
RECORD_TEXTS = """
const context = CanvasRenderingContext2D.prototype, { fillText, clearRect } = context;
context.fillText = function (text, ...rest) { this.canvas.texts?.push(text); fillText.call(this, text, ...rest); };
context.clearRect = function (...box) { this.canvas.texts = []; clearRect.apply(this, box); };
"""


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server of the filled store, which no test changes."""
    directory = tmp_path_factory.mktemp("a \"site' é")
    store = fill(directory)
    with serving(directory / "store") as server:
        server.store, server.directory = store, directory
        yield server


# Playwright keeps an event loop running in its thread, which other modules' tests must not meet.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("TENSORKEEP_REQUIRE_ALL") == "1" else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, a breach of the content policy, a dialog, or a request to anywhere else."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.add_init_script(RECORD_TEXTS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
    assert not faults
