// What every page does: put its controls into the address, answer keys, and copy code.
"use strict";

function allowComparing() {
  const button = document.getElementById("compare");
  if (button) button.disabled = all("[name=pick]:checked").length !== 2;
}

document.addEventListener("redraw", allowComparing);
document.addEventListener("change", allowComparing);

function change(edit) {
  const query = new URLSearchParams(location.search);
  edit(query);
  navigate(query);
}

// A search answers while it is typed.
document.addEventListener("input", ({ target }) => {
  if (!target.matches("[type=search][data-address]")) return;
  change((query) => {
    query.delete("page");
    if (target.value) query.set(target.name, target.value);
    else query.delete(target.name);
  });
});

// A box's value is in the address while it is ticked, or with "unticked" while it is not. With "all", its whole group is.
document.addEventListener("change", ({ target }) => {
  const { name, checked, dataset } = target;
  if (target.matches("[type=range][data-address]")) change((query) => query.set(name, target.value));
  if (!target.matches("[type=checkbox][data-address]")) return;
  change((query) => {
    if (dataset.address === "all") {
      const ticked = all(`[name=${name}]:checked`).map((box) => decodeURIComponent(box.value));
      query.delete(name);
      for (const value of ticked.length ? ticked : ["none"]) query.append(name, value);
      return;
    }
    query.delete(name, decodeURIComponent(target.value));
    if (checked !== (dataset.address === "unticked")) query.append(name, decodeURIComponent(target.value));
    // Without this, unticking the last run would bring back all.
    if (target.closest(".picker") && name === "run") query.set("only", "1");
  });
});

document.addEventListener("click", async (event) => {
  const { target } = event;
  for (const menu of all(".menu[open]")) menu.open = menu.contains(target);
  // A link to the same page changes it in place, which keeps the scrolling and the focus.
  const anchor = target.closest('#live a[href^="?"]');
  if (anchor && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    navigate(anchor.search.slice(1), true);
  }
  if (!target.matches(".copy")) return;
  const code = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  } catch {
    // Only loopback and HTTPS have a clipboard.
    getSelection().selectAllChildren(code);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") for (const menu of all(".menu[open]")) menu.open = false;
  if (event.target.matches("input:not([type=checkbox], [type=range])")) {
    if (event.key === "Escape") event.target.blur();
  } else if (event.key === "/") {
    event.preventDefault();
    (document.querySelector("main [type=search]") ?? document.querySelector("[type=search]")).focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = all("a.row");
    const at = rows.indexOf(event.target.closest("tr, li")?.querySelector("a.row"));
    rows[Math.max(0, at + (event.key === "j" ? 1 : -1))]?.focus();
  }
});

document.dispatchEvent(new Event("redraw"));
