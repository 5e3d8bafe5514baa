// Keeps the page in step with the store and with its address. Pictures draw themselves at "redraw".
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Changes the address without loading a page. With `isStep`, Back undoes it.
let navigate;

{
  const POLL_MS = 2000;
  const live = document.getElementById("live");
  const [offline, paused] = ["offline", "paused"].map((id) => document.getElementById(id));
  const pause = (time) => new Promise((resume) => setTimeout(resume, time));
  let isPressed = false;
  let isWanted = false;
  let isRefreshing = false;

  // The parts that hold selected text. Changing one could change what is about to be copied.
  function selectedParts() {
    const selection = getSelection();
    if (selection.isCollapsed) return [];
    const range = selection.getRangeAt(0);
    return all(".card, .figures, .heading, .toolbar, p", live).filter((part) => range.intersectsNode(part));
  }

  // Changes only what differs, so that scrolling, the focus and the plots stay as they are.
  function merge(fresh) {
    const selected = selectedParts();
    const focused = document.activeElement;
    paused.hidden = true;
    Idiomorph.morph(live, fresh, {
      callbacks: {
        beforeNodeMorphed(node, newer) {
          if (!selected.includes(node)) return !node.matches?.("[data-drawn]");
          if (node.textContent !== newer.textContent) paused.hidden = false;
          return false;
        },
        beforeAttributeUpdated(name, element) {
          if (name === "checked") return element.name !== "pick";
          return name === "value" ? element !== focused || element.type === "checkbox" : name !== "open";
        },
      },
    });
    // A browser without `moveBefore` drops the focus of an element that has moved.
    if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
    document.dispatchEvent(new Event("redraw"));
  }

  // One request at a time, however fast the reader types.
  async function refresh() {
    isWanted = true;
    if (isRefreshing) return;
    isRefreshing = true;
    try {
      while (isWanted) {
        isWanted = false;
        const text = await (await fetch(location.href)).text();
        const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("live");
        // Nothing may move under a click or a drag.
        while (isPressed) await pause(50);
        offline.hidden = fresh !== null;
        if (fresh && !isWanted) merge(fresh);
      }
    } catch {
      offline.hidden = false;
    } finally {
      isRefreshing = false;
    }
  }

  async function follow() {
    for (;;) {
      await pause("working" in live.dataset && offline.hidden ? 100 : POLL_MS);
      if ("working" in live.dataset) await refresh();
      else if ("revision" in live.dataset && !document.hidden && !isRefreshing) {
        const answer = await fetch("revision").catch(() => null);
        const revision = answer?.ok ? await answer.text().catch(() => null) : null;
        if (revision === null) offline.hidden = false;
        else if (revision !== live.dataset.revision || !offline.hidden) await refresh();
      }
    }
  }

  navigate = (query, isStep = false) => {
    history[isStep ? "pushState" : "replaceState"](null, "", `${query}` ? `?${query}` : location.pathname);
    document.dispatchEvent(new Event("redraw"));
    refresh();
  };

  addEventListener("popstate", () => {
    // What is being typed is otherwise left alone.
    if (document.activeElement.matches("input")) document.activeElement.blur();
    document.dispatchEvent(new Event("redraw"));
    refresh();
  });
  for (const name of ["pointerdown", "pointermove", "pointerup", "pointercancel", "contextmenu", "blur"]) {
    addEventListener(name, (event) => (isPressed = event.buttons === 1 && name !== "contextmenu"));
  }
  document.addEventListener("selectionchange", () => !paused.hidden && getSelection().isCollapsed && refresh());
  follow();
}
