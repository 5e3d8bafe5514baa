"""The pages in headless Chromium, used as a person would."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from ui_support import AWKWARD, drawn, points, proxying, serving

import tensorkeep

SHOWN = AWKWARD.replace("\u202e", "\\u{202e}")


def test_from_the_runs_to_a_checkpoint_by_keyboard(site, page):
    page.goto(site.link)
    expect(page.locator("tr", has_text="base")).to_contain_text(re.compile(r"finished60.*0\.5 loss1 damaged"))
    page.keyboard.press("/")
    page.keyboard.type("SMA")
    expect(page.locator("a.row")).to_have_text(["tuned"])
    page.reload()
    expect(page.locator("a.row")).to_have_text(["tuned"])
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("section", has_text="Inputs")).to_contain_text("base@20")

    page.get_by_label("Go to a run").fill("base")
    page.keyboard.press("Enter")
    drawn(page.locator(".plot"))
    page.locator(".canvas").focus()
    for key in ["Home", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator("output")).to_have_text("0.5 at step 20, best")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("base@20")
    expect(page.locator("section", has_text="Why it is kept")).to_contain_text("among the best")
    expect(page.locator("div.entry", has_text="h.1.weight")).to_have_text("h.1.weightfloat32[20, 10]800 B")
    with page.expect_download() as download:
        page.get_by_text("Download as .safetensors").click()
    assert download.value.suggested_filename == "base-20.safetensors"


def test_a_run_marks_its_checkpoints_in_both_themes(site, page):
    page.goto(site.url("/run", name="base"))
    plot = points(site, "base", "loss")
    assert {row[0]: row[3] for row in plot["line"]} == {10: 3, 20: 0.5, 30: 2, 40: "NaN", 50: 1.5, 60: 1}
    assert [mark[:2] for mark in plot["checkpoints"]] == [[60, "kept"], [50, "damaged"], [20, "best"]]
    assert plot["resumes"] == [30]
    expect(page.locator(".attempts tbody td:nth-child(3)")).to_have_text(["from scratch", "resumed from base@30"])
    expect(page.locator("section", has_text="Config")).to_contain_text("optimizer.lr0.25")

    def painted():
        """The colours of the legend, if the canvas has them all."""
        drawn(page.locator(".plot"))
        return page.evaluate("""() => {
            const canvas = document.querySelector("canvas"), seen = new Set();
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            for (let at = 0; at < data.length; at += 4) seen.add(`rgb(${data[at]}, ${data[at + 1]}, ${data[at + 2]})`);
            const keys = [...document.querySelectorAll(".key:is(.kept, .best, .damaged)")];
            return keys.map((key) => getComputedStyle(key).backgroundColor).filter((color) => seen.has(color));
        }""")

    light = painted()
    page.get_by_label("Switch between light and dark").click()
    dark = painted()
    assert len({*light, *dark}) == 6
    page.reload()
    assert painted() == dark


def test_comparing_lineage_models_and_storage(site, page):
    page.goto(site.url("/run", name="base"))
    for step in (20, 60):
        page.get_by_label(f"Compare base@{step}").check()
    page.get_by_role("button", name="Compare two").click()
    expect(page.locator(".heatmap td")).to_have_text(["2.0"] * 3)

    page.get_by_role("link", name="Models").click()
    expect(page.locator("tr", has_text="chat:2")).to_contain_text("prod")
    page.get_by_text("Compare with 1").click()
    expect(page.locator(".heatmap td")).to_have_text(["identical", "0.01", "0.5"])
    expect(page.locator(".heatmap td")).to_have_class(["same", "heat1", "heat8"])

    page.get_by_role("link", name="Lineage").click()
    expect(page.locator(".graph path")).to_have_count(2)
    boxes = [page.locator(f".node:has(.title:text-is('{run}'))").bounding_box() for run in ("base", "tuned")]
    assert boxes[0]["x"] + boxes[0]["width"] < boxes[1]["x"]
    page.get_by_label("Lineage of tuned@5").click()
    expect(page.locator(".heading")).to_contain_text("1 ancestor, 1 descendant")
    page.get_by_role("link", name="step 20").click()
    expect(page.locator("h1")).to_have_text("base@20")


def test_names_stay_text_on_every_page(site, page):
    for path in ["/", "/curves", "/run", "/models", "/lineage", "/compare", "/storage", "/checkpoint"]:
        page.goto(site.url(path, name=AWKWARD, ref=AWKWARD, a="tuned", b=AWKWARD))
        expect(page.locator("#live")).to_contain_text(SHOWN)
        assert page.locator("main img").count() == 0
        assert "\u202e" not in page.content()

    # The store's path has quotes in it too.
    scope = {"tensorkeep": tensorkeep}
    exec(page.locator(".code pre").inner_text(), scope)
    assert scope["state"]["text"] == AWKWARD
    page.goto(site.link)
    page.get_by_label(f"Plot {SHOWN}").check()
    page.get_by_role("link", name="Plot 1 run").click()
    drawn(page.locator(".plot"))
    page.locator(".canvas").press("End")
    expect(page.locator(".tip .chosen td")).to_have_text([SHOWN, "1"])
    page.goto(site.link)
    page.get_by_role("link", name="..", exact=True).click()
    expect(page.locator("h1")).to_have_text("..")


def test_it_follows_a_store_from_nothing_to_a_live_run(store, tmp_path, page):
    noise = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    state = {"noise": noise, "zeros": np.zeros(400_000, np.uint8)}
    with serving(tmp_path / "store") as server:
        page.goto(server.link)
        expect(page.get_by_text("No runs yet")).to_be_visible()
        store.save(state, "live", step=1, metrics={"loss": 2})
        page.get_by_role("link", name="live").click()
        page.get_by_label("Compare live@1").check()
        store.save(state, "live", step=2, metrics={"loss": 1})
        expect(page.locator("output")).to_have_text("1 at step 2")
        expect(page.locator(".uplot")).to_have_count(1)
        expect(page.get_by_label("Compare live@1")).to_be_checked()
        expect(page.get_by_label("Compare live@1")).to_be_focused()

        page.get_by_role("link", name="Storage").click()
        sizes = ["1.00 MB", re.compile(r"^1\d\d\.\d\d kB"), "500.00 kB", re.compile(r"^399\.\d\d kB")]
        expect(page.locator(".figures strong")).to_have_text(sizes)

        for step in range(3, 53):
            store.save({}, "live", step=step)
        page.goto(server.url("/run", name="live"))
        expect(page.locator("a.row")).to_have_count(50)
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tr:has(a.row) td:nth-child(2)")).to_have_text(["2", "1"])
    expect(page.get_by_text("not connected")).to_be_visible()


@pytest.mark.parametrize("strips", [True, False])
def test_it_works_under_a_path_prefix(site, page, strips):
    prefix = "/user/me/proxy/8357"
    with serving(site.directory / "store", "--token") as server, proxying(server, prefix, strips) as root:
        failed = []
        page.on("response", lambda response: response.status >= 400 and failed.append(response.url))
        page.goto(root + server.link.rpartition("/")[2])
        assert (page.url, [cookie["path"] for cookie in page.context.cookies()]) == (root, [prefix])
        page.get_by_label("Go to a run").fill("base")
        with page.expect_response(f"{root}revision"):
            page.keyboard.press("Enter")
        drawn(page.locator(".plot"))
        page.locator(".canvas").press("End")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("base@60")
        assert not failed


def test_every_link_is_relative(site):
    for path in ["/", "/curves", "/run", "/models", "/lineage", "/compare", "/storage", "/checkpoint", "/nothing"]:
        text = site.get(path, name="base", ref="tuned", a="base@best", b="tuned").body.decode()
        assert {link[0] for link in re.findall(r'(?:href|src|action)="([^"]+)', text)}.isdisjoint("/"), path


def test_a_phone_can_read_it(store, tmp_path, page):
    for step in (1, 2):
        layers = {
            f"transformer.h.{layer}.attention.weight": np.full((4, 4), step * 0.123 + layer) for layer in range(8)
        }
        moments = {number: {"exp_avg": np.full(4, step + 0.5)} for number in range(3)}
        store.save({"model": layers, "optimizer": {"state": moments}}, "gpt", step=step, metrics={"loss": step})
    page.set_viewport_size({"width": 390, "height": 800})
    with serving(tmp_path / "store") as server:

        def open_page(path, **query):
            page.goto(server.url(path, **query))
            expect(page.locator("[data-working]")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") == 390, path

        open_page("/checkpoint", ref="gpt")
        assert page.locator("div.entry .name").first.bounding_box()["height"] < 45
        open_page("/compare", a="gpt@1", b="gpt@2")
        cells = page.locator(".heatmap td")
        assert cells.evaluate_all("cells => cells.map(cell => cell.scrollWidth > cell.clientWidth)") == [False] * 8
        expect(page.locator(".heatmap th").first).to_have_text("layer")
        page.get_by_role("link", name="optimizer").click()
        expect(page.locator(".heatmap th").first).to_have_text("parameter")
        open_page("/")
        page.locator("#runs").evaluate("table => table.scrollTo(1000, 0)")
        expect(page.locator("th", has_text="Updated")).to_be_in_viewport()
        expect(page.locator("a.row")).to_be_in_viewport(ratio=1)
        open_page("/curves")
        open_page("/run", name="gpt")


def test_the_runs_and_storage_agree_on_the_largest_run(store, tmp_path, page):
    store.save({"zeros": np.zeros(100_000, np.uint8)}, "sparse")
    store.save({"noise": np.random.default_rng(0).integers(0, 256, 50_000, np.uint8)}, "dense")
    with serving(tmp_path / "store") as server:
        for link in (server.url("/", sort="size"), server.url("/storage")):
            page.goto(link)
            expect(page.locator("th[aria-sort]")).to_have_text("Logical size")
            expect(page.locator("a.row")).to_have_text(["sparse", "dense"])
        page.get_by_role("link", name="Stored").click()
        expect(page.locator("a.row")).to_have_text(["dense", "sparse"])
