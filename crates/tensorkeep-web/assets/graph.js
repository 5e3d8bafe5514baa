// Places the cards of a .graph with dagre, and draws the arrows. An edge is [checkpoint, its card, the card it leads to].
"use strict";

{
  const MARGIN = 32;

  function shape(name, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", name);
    for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
    return element;
  }

  // Level at every point, so that it leaves and enters a card squarely.
  function curve(points) {
    const bend = ({ x, y }, at) => {
      const before = points[at];
      const reach = Math.max(Math.abs(x - before.x) / 2, 24);
      return `C${before.x + reach},${before.y} ${x - reach},${y} ${x},${y}`;
    };
    return `M${points[0].x},${points[0].y} ${points.slice(1).map(bend).join(" ")}`;
  }

  function layOut(element) {
    element.classList.add("placed");
    const cards = [...element.querySelectorAll(".node")];
    const edges = JSON.parse(element.dataset.edges);
    const graph = new dagre.graphlib.Graph();
    graph.setGraph({ rankdir: "LR", nodesep: 24, ranksep: 88, marginx: MARGIN, marginy: MARGIN });
    cards.forEach((card, at) => graph.setNode(`${at}`, { width: card.offsetWidth, height: card.offsetHeight }));
    for (const [, from, to] of edges) graph.setEdge(`${from}`, `${to}`, {});
    dagre.layout(graph);

    const boxes = cards.map((_, at) => {
      const { x, y, width, height } = graph.node(`${at}`);
      return { left: Math.round(x - width / 2), top: Math.round(y - height / 2), width };
    });
    const arrows = shape("svg", { "aria-hidden": "true" });
    for (const [id, from, to] of edges) {
      const middle = (at, row) => boxes[at].top + 1 + row.offsetTop + row.offsetHeight / 2;
      const row = cards[from].querySelector(`[data-id="${id}"]`) ?? cards[from].firstElementChild;
      const start = { x: boxes[from].left + boxes[from].width, y: middle(from, row) };
      const end = { x: boxes[to].left - 7, y: middle(to, cards[to].firstElementChild) };
      // A step between neighbours needs none of the bends that lead a longer edge around cards.
      const bends = graph.edge(`${from}`, `${to}`).points.slice(1, -1);
      arrows.append(
        shape("path", { d: curve([start, ...(bends.length > 1 ? bends : []), end]) }),
        shape("polygon", { points: `${end.x - 1},${end.y - 4} ${end.x + 7},${end.y} ${end.x - 1},${end.y + 4}` }),
        shape("circle", { cx: start.x, cy: start.y, r: 3.5 }),
      );
    }
    cards.forEach((card, at) => Object.assign(card.style, { left: `${boxes[at].left}px`, top: `${boxes[at].top}px` }));
    Object.assign(element.style, { width: `${graph.graph().width}px`, height: `${graph.graph().height}px` });
    element.append(arrows);
    // It opens at its subject, or else at the root that most was made from.
    const isRoot = (at) => graph.predecessors(`${at}`).length === 0;
    const weight = (at) => [cards[at].matches(".current"), isRoot(at), graph.successors(`${at}`).length];
    const heavier = (a, b) => weight(b).reduce((order, value, at) => order || value - weight(a)[at], 0);
    const [first] = [...cards.keys()].sort(heavier);
    const { x, y } = graph.node(`${first}`);
    const viewport = element.parentElement;
    viewport.scrollTo(x - viewport.clientWidth / 2, y - viewport.clientHeight / 2);
  }

  document.addEventListener("redraw", () => document.querySelectorAll(".graph:not(.placed)").forEach(layOut));
}
