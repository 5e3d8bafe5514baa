"""The table of runs and the plots, in headless Chromium."""

import math
import re
import subprocess
import sys
from urllib.parse import parse_qs

import numpy as np
import pytest
from playwright.sync_api import expect
from ui_support import checkpointer, drag, drawn, points, serving

import tensorkeep

SWEEP = [f"sweep-{number}" for number in range(1, 13)]
LENGTH, SPIKE, NAN = 30_000, 12_345, 20_001


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A sweep from the best of `base`, a run that went back and replayed inexactly, and a long one with a spike."""
    directory = tmp_path_factory.mktemp("lab")
    store = tensorkeep.Store(directory / "store")
    with checkpointer(store, "base", every=10, keep=tensorkeep.Keep(last=1, best=1, by="loss", mode="min")) as ckpt:
        for step in range(1, 31):
            ckpt.tick(step, {"loss": 1 + abs(step - 20)})
    store.alias(store.register("base@best", "chat"), "prod")
    for number, name in enumerate(SWEEP, 1):
        config = {"lr": number / 10_000, "seed": 7, "optimizer": {"name": "adam" if number % 2 else "sgd"}}
        with checkpointer(store, name, config=config, every=20) as ckpt:
            ckpt.restore(fork_from="base@best")
            for step in range(21, 41):
                ckpt.tick(step, {"loss": 10 ** (-number * (step - 20) / 80), "tokens": step, "lr": 0})

    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    (directory / "train.py").write_text("first")
    for command in (["init", "-q"], ["add", "train.py"], ["commit", "-q", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run([*git, *command], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "__file__", str(directory / "train.py"), raising=False)
        with checkpointer(store, "rewound", every=10, keep="all") as ckpt:
            for step in range(1, 51):
                ckpt.tick(step, {"loss": 100 - step, "lr": 0.5})
        (directory / "train.py").write_text("second")
        with checkpointer(store, "rewound", every=10, keep="all") as ckpt:
            ckpt.restore(20)
            for step in range(21, 41):
                ckpt.tick(step, {"loss": 100 - step - (10 if step >= 25 else 0), "lr": 0.5})

    with checkpointer(store, "long") as ckpt:
        for step in range(1, LENGTH + 1):
            ckpt.log({"loss": {SPIKE: 50.0, NAN: math.nan}.get(step, 1.0 + step % 2)}, step)
        for step in (1, 2, 3):
            ckpt.log({"huge": (-1) ** step * 1e308, "tiny": step * 5e-324, "narrow": 1 + step * 1e-7}, step)
    for loss in (3, 2):
        store.save({"weights": np.ones(1)}, "lr=0.1", metrics={"loss": loss})
    with serving(directory / "store") as server:
        yield server


def address(page):
    return parse_qs(page.evaluate("location.search")[1:])


def test_the_table_shows_what_differs_and_keeps_its_state_in_the_address(lab, page):
    page.goto(lab.url("/", q="sweep", sort="name"))
    names, headings = page.locator("a.row"), page.locator("#runs tr:not(.kinds) th")
    expect(names).to_have_text(SWEEP)
    expect(headings).to_have_text(
        ["Run", "Status", "Step", "lr", "optimizer.name", "loss", "Checkpoints", "Logical size", "Updated"]
    )
    search = page.get_by_label("Search the runs")
    for typed, found in [
        ("lr<3e-4", SWEEP[:2]),
        ("lr >= 0.001 and optimizer.name = sgd", [SWEEP[9], SWEEP[11]]),
        ("lr=0.0002", [SWEEP[1]]),
        ("sweep loss<0.005", SWEEP[9:]),
    ]:
        search.fill(typed)
        expect(names).to_have_text(found)
    headings.get_by_text("loss").click()
    expect(names).to_have_text(SWEEP[:8:-1])
    headings.get_by_text("loss").click()
    expect(names).to_have_text(SWEEP[9:])
    page.get_by_text("Columns").click()
    page.get_by_label("seed").check()
    expect(headings.get_by_text("seed")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_label("Plot sweep-11").check()
    expect(page.locator("#plot-runs")).to_have_text("Plot 1 run")
    table = page.locator("#runs").inner_text()
    page.reload()
    assert page.locator("#runs").inner_text() == table
    expect(page.get_by_label("Plot sweep-11")).to_be_checked()

    for typed, words in [("rate<1", 'a setting called "rate"'), ("lr<", "not a condition")]:
        search.fill(typed)
        expect(page.locator(".empty")).to_contain_text(words)


def test_runs_share_a_plot_and_the_address_holds_how_it_is_shown(lab, page):
    page.goto(lab.url("/", q="sweep lr>=0.0011"))
    page.get_by_role("link", name="Plot 2 runs").click()
    expect(page.locator("#config-table tbody tr")).to_have_text(["lr0.00110.0012", "optimizer.nameadamsgd"])
    plot = page.locator("#plot-loss")
    assert "20" in drawn(plot)

    # A fork begins with its parent's line.
    plot.locator(".canvas").press("Home")
    expect(plot.locator("output")).to_have_text("20 at step 1")
    page.keyboard.press("End")
    expect(plot.locator(".tip tr:not(.head)")).to_have_text(["sweep-110.0017783", "sweep-120.001"])

    page.get_by_label("Log scale for loss").click()
    page.get_by_label("Smoothing").fill("0.9")
    page.get_by_label("Plot sweep-11").uncheck()
    expect(page.locator(".legends .series")).to_have_text(["sweep-12"])
    assert address(page) == {"q": ["sweep lr>=0.0011"], "log": ["loss"], "smooth": ["0.9"], "hide": ["sweep-11"]}
    page.reload()
    assert {"0.001", "0.01", "0.1", "1", "10"} <= set(drawn(plot))
    plot.locator(".canvas").press("Home")
    page.keyboard.press("ArrowRight")
    decay = 0.9 ** (300 / 39)
    expect(plot.locator(".tip .chosen td")).to_have_text(["sweep-12", f"{(20 * decay + 19) / (decay + 1):.3f}", "19"])

    page.get_by_role("link", name="elapsed").click()
    expect(page.get_by_role("link", name="elapsed")).to_have_attribute("aria-current", "true")
    assert any(re.fullmatch(r"[\d.]+s", label) for label in drawn(plot))


def test_zooming_fetches_the_detail_and_loses_no_spike(lab, page):
    page.goto(lab.url("/run", name="long", metrics="loss"))
    plot = page.locator("#plot-loss")
    assert {"50", "×"} <= set(drawn(plot))  # noqa: RUF001
    expect(plot.locator(".remarks")).to_have_text("1 not finite")
    box = plot.locator(".canvas").bounding_box()
    for share in np.arange(0.41, 0.45, 0.004):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + 60)
        if plot.locator(".tip .chosen").inner_text().endswith(" 50"):
            break
    else:
        pytest.fail("the spike cannot be pointed at")
    drag(page, plot, 0.38, 0.48)
    low, high = (int(address(page)[end][0]) for end in ("from", "to"))
    assert 5000 < low < SPIKE < high < NAN
    assert "50" in drawn(plot)
    page.go_back()
    expect(plot.locator(".remarks")).to_have_text("1 not finite")

    page.goto(lab.url("/run", name="long", metrics="loss", **{"from": SPIKE - 1, "to": SPIKE + 3}))
    assert drawn(plot)[:5] == [f"{step:,}" for step in range(SPIKE - 1, SPIKE + 4)]
    plot.locator(".canvas").press("Home")
    page.keyboard.press("ArrowRight")
    expect(plot.locator("output")).to_have_text("50 at step 12,345")
    plot.locator(".canvas").dblclick()
    page.get_by_label("Clip outliers").check()
    assert "30K" in drawn(plot) and "50" not in drawn(plot)


def test_any_zoom_by_step_or_time_has_the_spike_in_few_buckets(lab):
    whole = points(lab, "long", "loss", buckets=50)
    assert len(whole["line"]) <= 110 and sum(row[6] for row in whole["line"]) == LENGTH
    assert [row[5] for row in whole["line"] if row[0] <= SPIKE <= row[1]] == [50]
    assert [row[7] for row in whole["line"] if row[0] <= NAN <= row[1]] == [1]
    close = points(lab, "long", "loss", **{"from": SPIKE, "to": SPIKE})
    (time,) = (row[2] for row in close["line"] if row[0] == SPIKE == row[1])
    for axis, origin in [("time", 0), ("elapsed", whole["started"])]:
        moment = (time - origin) / 1000
        line = points(lab, "long", "loss", x=axis, buckets=50, **{"from": moment - 0.001, "to": moment + 0.001})["line"]
        (row,) = (row for row in line if row[0] <= SPIKE <= row[1])
        assert row[5] == 50 and row[6] < LENGTH / 200
    for query, status in [({"run": "lost"}, 404), ({"run": "long", "from": "nan"}, 400)]:
        response = lab.get("/points", metric="loss", **query)
        assert (response.status, response.body.startswith(b'{"error":')) == (status, True)


def test_no_axis_repeats_a_label_whatever_the_values(lab, page):
    page.set_viewport_size({"width": 1280, "height": 1600})
    page.goto(lab.url("/run", name="long"))
    labels = drawn(page.locator("#plot-narrow"))
    assert "1.0000002" in labels and len(set(labels)) == len(labels)
    for name in ("huge", "tiny"):
        labels = drawn(page.locator(f"#plot-{name}"))
        assert "0" in labels and not re.search("NaN|undefined|∞", "".join(labels))


def test_a_run_that_went_back_is_one_line_and_marks_where_the_replay_differs(lab, page):
    answer = points(lab, "rewound", "loss", abandoned=1)
    assert [row[0] for row in answer["line"]] == list(range(1, 41))
    assert [[row[0] for row in part] for part in answer["abandoned"]] == [list(range(21, 51))]
    assert [mark[0] for mark in answer["checkpoints"]] == [40, 30, 20, 10]

    page.goto(lab.url("/run", name="rewound"))
    loss, rate = page.locator("#plot-loss"), page.locator("#plot-lr")
    assert "≠" in drawn(loss) and "≠" not in drawn(rate)
    expect(loss.get_by_text("replay differs")).to_have_attribute("title", re.compile("Step 25 gave 75, then 65"))
    assert "50" not in drawn(rate)
    page.get_by_label("Abandoned").check()
    assert "50" in drawn(rate)
    expect(page.locator(".attempts summary").first).not_to_contain_text("uncommitted")
    expect(page.locator(".attempts summary").last).to_contain_text("uncommitted changes")

    loss.locator(".canvas").press("Shift+End")
    page.keyboard.press("Shift+ArrowLeft")
    expect(loss.locator("output")).to_have_text("60 at step 30, kept")
    page.keyboard.press("Enter")
    expect(page.locator(".figures")).to_contain_text("loss60.0")


def test_a_run_without_steps_is_plotted_by_save_and_found_by_a_name_like_a_condition(lab, page):
    page.goto(lab.url("/", q="lr=0.1"))
    page.get_by_role("link", name="lr=0.1").click()
    expect(page.locator("output")).to_have_text("2 at save 2")


def test_the_lineage_of_a_run_has_what_began_from_its_best(lab, page):
    page.set_viewport_size({"width": 900, "height": 500})
    page.goto(lab.url("/run", name="base"))
    page.locator("main").get_by_role("link", name="Lineage").click()
    expect(page.locator(".heading")).to_contain_text("0 ancestor runs, 12 descendant runs")
    page.goto(lab.url("/lineage"))
    root = page.locator(".node", has_text="base")
    expect(root).to_be_in_viewport(ratio=1)
    expect(root).to_contain_text("chat:prod")
