from xml.etree import ElementTree


def cells(shown):
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    names, *rows = ([cell.text for cell in row] for row in page.iter("tr"))
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_records_are_tables_and_their_text_stays_text(store):
    assert store.runs()._repr_html_() is None
    saved = store.save(bytes(2_000_000), "<b>run", step=0, metrics={"a&b": 0.123456})
    store.register(saved, "<i>")
    [row] = cells(store.checkpoints())
    assert [row] == cells(store.get(saved)) and row.pop("created")
    expected = {"id": saved.id[:8], "run": "<b>run", "step": "0", "size": "2.00 MB", "metrics": "a&b=0.1235"}
    assert row == expected | {"marks": "<i>:1"}
    assert cells(store.runs())[0]["checkpoints"] == "1"
    assert cells(store.versions())[0]["version"] == "<i>:1"


def test_a_long_list_is_cut_short(store):
    for step in range(52):
        store.save(step, "run", step=step)
    assert len(cells(store.checkpoints())) == 50 and "and 2 more" in store.checkpoints()._repr_html_()
