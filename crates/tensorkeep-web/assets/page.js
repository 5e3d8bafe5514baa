// What every page does: follow the store, answer keys, and copy code. Pictures draw themselves at "redraw".
"use strict";

const POLL_MS = 2000;
const live = () => document.getElementById("live");
const all = (selector) => [...document.querySelectorAll(selector)];

// Puts a newer body in place, and carries over what the reader had opened, ticked and focused.
async function refresh() {
  const address = location.href;
  const response = await fetch(address);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  if (!fresh || address !== location.href) return;
  const identity = (element) => element.id || element.value || element.dataset.name || element.href || element.textContent;
  const marked = (selector) => new Set(all(selector).map(identity));
  const [open, ticked, focused] = ["#live details[open]", "#live :checked", "#live :focus"].map(marked);
  live().replaceWith(fresh);
  for (const details of all("#live details[id]")) details.open = open.has(details.id);
  for (const box of all("#live [type=checkbox]")) box.checked = ticked.has(box.value);
  document.dispatchEvent(new Event("redraw"));
  const focusable = all("#live :is(a, input, button, summary, [tabindex])");
  focusable.find((element) => focused.has(identity(element)))?.focus({ preventScroll: true });
}

async function follow() {
  for (;;) {
    const { revision, working } = live().dataset;
    if (revision === undefined && working === undefined) return;
    const offline = document.getElementById("offline");
    await new Promise((resume) => setTimeout(resume, working === undefined || !offline.hidden ? POLL_MS : 100));
    // A refresh would undo a selection that is about to be copied.
    if (working === undefined && (document.hidden || String(getSelection()))) continue;
    try {
      const now = await fetch("/revision");
      if (now.ok && (await now.text()) !== revision) await refresh();
      offline.hidden = now.ok;
    } catch {
      offline.hidden = false;
    }
  }
}

function allowComparing() {
  const button = document.getElementById("compare");
  if (button) button.disabled = all("[name=pick]:checked").length !== 2;
}

document.addEventListener("redraw", allowComparing);
document.addEventListener("change", allowComparing);

// The search of the runs answers while it is typed.
document.addEventListener("input", ({ target }) => {
  if (!target.matches(".heading .filter input")) return;
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(target.form))}`);
  refresh().catch(() => {});
});

document.addEventListener("click", async ({ target }) => {
  // A tab or a page of a list far down comes back at the same place.
  const anchor = target.closest(".tabs a[href], .pager a[href]");
  if (anchor) anchor.hash = anchor.closest("#checkpoints")?.id ?? "";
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
  if (event.target.matches("input:not([type=checkbox])")) {
    if (event.key === "Escape") event.target.blur();
  } else if (event.key === "/") {
    event.preventDefault();
    (document.querySelector("main [type=search]") ?? document.querySelector("[type=search]")).focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = all("a.row");
    const at = rows.indexOf(event.target.closest("tr")?.querySelector("a.row"));
    rows[Math.max(0, at + (event.key === "j" ? 1 : -1))]?.focus();
  }
});

document.dispatchEvent(new Event("redraw"));
follow();
