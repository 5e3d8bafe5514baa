"""The pages while runs are logging, saving and dying."""

import subprocess
import sys

from playwright.sync_api import expect
from ui_support import checkpointer, drawn, serving

LOGGING = """
import sys, tensorkeep
with tensorkeep.Checkpointer(sys.argv[1], "doomed", rng=False) as ckpt:
    for step, line in enumerate(sys.stdin, 1):
        ckpt.tick(step, {"loss": float(line)})
"""


def test_points_appear_without_a_save_and_a_killed_run_shows_as_lost(tmp_path, page):
    command = [sys.executable, "-c", LOGGING, tmp_path / "store"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as run, serving(tmp_path / "store") as server:
        page.goto(server.url("/curves"))
        for step, loss in enumerate([4, 3], 1):
            print(loss, file=run.stdin, flush=True)
            expect(page.locator("output")).to_have_text(f"{loss} at step {step}")
        expect(page.locator(".picker .status")).to_have_text("running")
        run.kill()
        run.wait()
        expect(page.locator(".picker .status")).to_have_text("lost")


def test_a_refresh_disturbs_nothing(store, tmp_path, page):
    config = {f"setting-{number}": number for number in range(60)}
    with checkpointer(store, "live", config=config, keep="all") as ckpt, serving(tmp_path / "store") as server:

        def save():
            ckpt.save(ckpt.step + 1, metrics={"loss": 100 - ckpt.step}).result()

        def save_and_see():
            save()
            expect(page.locator("#listing a.row")).to_have_count(ckpt.step)

        for _ in range(3):
            save()
        page.set_viewport_size({"width": 500, "height": 2400})
        page.goto(server.url("/run", name="live"))
        plot, canvas = page.locator(".plot"), page.locator(".canvas")
        drawn(plot)
        page.get_by_label("Compare live@1").check()
        page.locator(".attempts summary").click()
        boxes = page.locator("#attempts, #config, #listing")
        scroll = "boxes => boxes.map(box => box.scrollLeft + box.scrollTop)"
        boxes.evaluate_all("boxes => boxes.forEach(box => box.scrollTo(60, 60))")
        page.mouse.move(0, 0)
        canvas.press("Home")
        page.keyboard.press("ArrowRight")
        save_and_see()
        assert "4" in drawn(plot)
        assert boxes.evaluate_all(scroll) == [60, 60, 60]
        expect(canvas).to_be_focused()
        expect(plot.locator("output")).to_have_text("99 at step 2, kept")
        expect(page.get_by_label("Compare live@1")).to_be_checked()
        expect(page.locator(".attempts dl")).to_be_visible()

        # Selected text stays, with a sign, and the rest goes on.
        page.locator(".figures strong").first.select_text()
        save_and_see()
        assert page.evaluate("String(getSelection())") == "4"
        expect(page.get_by_text("not updated where text is selected")).to_be_visible()
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator(".figures strong").first).to_have_text("5")
        expect(page.get_by_text("not updated where text is selected")).to_be_hidden()

        drawn(plot)
        box = canvas.bounding_box()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100)
        with page.expect_request_finished(lambda request: "/run?" in request.url):
            save()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 100)
        page.mouse.up()
        expect(page).to_have_url(server.url("/run", name="live", **{"from": 2, "to": 4}))
        expect(page.locator("#listing a.row")).to_have_count(6)


def test_live_runs_keep_their_rows_and_a_new_one_keeps_what_is_typed(store, tmp_path, page):
    with checkpointer(store, "one") as one, checkpointer(store, "one-more") as other:
        one.save(1), other.save(1)
        with serving(tmp_path / "store") as server:
            page.goto(server.link)
            search = page.get_by_label("Search the runs")
            search.press_sequentially("oe")
            search.press("ArrowLeft")
            search.press("n")
            one.save(2)
            store.save({}, "done")
            expect(page.locator("tbody td:nth-child(3)")).to_have_text(["1", "2", "–"])  # noqa: RUF001
            expect(search).to_be_focused()
            assert search.evaluate("input => [input.value, input.selectionStart]") == ["one", 2]
