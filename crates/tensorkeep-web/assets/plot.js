// Draws each [data-plot] with uPlot. A point is [x, y or null, mark, id, y in words].
"use strict";

{
  const HEIGHT = 200;
  const MARKS = ["dropped", "kept", "damaged", "best"];
  const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
  // By metric, so that a zoom outlasts a refresh.
  const zooms = new Map();
  let drawn = [];

  // A canvas needs the colours that the theme's variables come to.
  function palette() {
    const probe = document.body.appendChild(document.createElement("i"));
    const resolve = (name) => {
      probe.style.color = `var(--${name})`;
      return [name, getComputedStyle(probe).color];
    };
    const colors = Object.fromEntries(["accent", "surface", "muted", "line", "best", "bad"].map(resolve));
    probe.remove();
    return colors;
  }

  function tick(value) {
    const size = Math.abs(value);
    if (size !== 0 && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(3)).toExponential();
    return compact.format(value);
  }

  function drawMark(context, mark, colors, isCrowded) {
    if (isCrowded && (mark === "dropped" || mark === "kept")) return;
    context.beginPath();
    if (mark === "best") {
      for (const [x, y] of [[0, -7], [7, 0], [0, 7], [-7, 0]]) context.lineTo(x, y);
    } else if (mark === "damaged") {
      for (const [x, y] of [[0, -7], [7, 5], [-7, 5]]) context.lineTo(x, y);
    } else {
      context.arc(0, 0, mark === "kept" ? 4.5 : 2.5, 0, 2 * Math.PI);
    }
    context.closePath();
    context.fillStyle = { dropped: colors.surface, kept: colors.accent, best: colors.best, damaged: colors.bad }[mark];
    context.strokeStyle = mark === "dropped" ? colors.muted : colors.surface;
    context.lineWidth = 1.25;
    context.fill();
    context.stroke();
  }

  function drawMarks(plot, { points, resumes }, colors) {
    const { ctx: context, bbox: box, scales } = plot;
    const isInView = (x) => x >= scales.x.min && x <= scales.x.max;
    context.save();
    context.strokeStyle = colors.muted;
    context.lineWidth = uPlot.pxRatio;
    context.setLineDash([4 * uPlot.pxRatio, 4 * uPlot.pxRatio]);
    context.beginPath();
    for (const x of resumes.filter(isInView).map((step) => plot.valToPos(step, "x", true))) {
      context.moveTo(x, box.top);
      context.lineTo(x, box.top + box.height);
    }
    context.stroke();
    context.setLineDash([]);
    // A value that is not finite has no height. Its mark tops a band.
    context.fillStyle = colors.bad;
    context.globalAlpha = 0.16;
    for (const [x] of points.filter(([x, y]) => y === null && isInView(x))) {
      context.fillRect(plot.valToPos(x, "x", true) - 3 * uPlot.pxRatio, box.top, 6 * uPlot.pxRatio, box.height);
    }
    context.globalAlpha = 1;
    for (const mark of MARKS) {
      const those = points.filter((point) => point[2] === mark && isInView(point[0]));
      // So many dots would only hide the line.
      const isCrowded = those.length > box.width / uPlot.pxRatio / 6;
      for (const [x, y] of those) {
        const top = y === null ? box.top : plot.valToPos(y, "y", true);
        context.setTransform(uPlot.pxRatio, 0, 0, uPlot.pxRatio, plot.valToPos(x, "x", true), top);
        drawMark(context, mark, colors, isCrowded);
      }
    }
    context.restore();
  }

  function draw(element, colors) {
    const data = JSON.parse(element.dataset.plot);
    const { points } = data;
    const name = element.dataset.name;
    const output = element.parentElement.querySelector("output");
    const resting = (output.dataset.resting ??= output.textContent);
    const [first, last] = [points[0]?.[0] ?? 0, points.at(-1)?.[0] ?? 1];
    const margin = (last - first) / 50 || 1;
    let chosen = null;
    const choose = (index) => {
      chosen = index;
      const [x, , mark, , value] = points[index] ?? [];
      output.textContent = mark ? `${value} at ${data.axis} ${x.toLocaleString("en")}, ${mark}` : resting;
    };
    const open = () => points[chosen] && location.assign(`/checkpoint?ref=${points[chosen][3]}`);
    const axis = {
      stroke: colors.muted,
      font: `11px ${getComputedStyle(element).fontFamily}`,
      ticks: { show: false },
      grid: { stroke: colors.line, width: 1 },
      values: (_, splits) => splits.map(tick),
    };
    const whole = Array.from({ length: 60 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
    const remember = (plot) => {
      const { min, max } = plot.scales.x;
      if (min > first || max < last) zooms.set(name, { min, max });
      else zooms.delete(name);
    };
    const range = (_, min, max) => ((min <= first && max >= last) || first === last ? [first - margin, last + margin] : [min, max]);
    const zoom = zooms.get(name);
    const plot = new uPlot(
      {
        width: element.clientWidth,
        height: HEIGHT,
        padding: [12, 12, 0, 0],
        legend: { show: false },
        cursor: { y: false, drag: { dist: 6 }, points: { size: 9 } },
        scales: { x: { time: false, range } },
        axes: [{ ...axis, size: 28, space: 64, incrs: whole, grid: { show: false } }, { ...axis, size: 52, space: 28 }],
        series: [{}, { stroke: colors.accent, width: 1.75, points: { show: false } }],
        hooks: {
          draw: [(plot) => drawMarks(plot, data, colors)],
          setCursor: [(plot) => choose(plot.cursor.idx)],
          setScale: [(plot, key) => key === "x" && remember(plot)],
        },
      },
      [points.map((point) => point[0]), points.map((point) => point[1])],
      element,
    );
    if (zoom) plot.setScale("x", zoom);
    // A click may be half of the double click that zooms out.
    let opening;
    plot.over.addEventListener("click", (event) => {
      clearTimeout(opening);
      if (event.detail === 1) opening = setTimeout(open, zooms.has(name) ? 300 : 0);
    });
    element.onkeydown = (event) => {
      const end = points.length - 1;
      const to = { ArrowLeft: (chosen ?? end + 1) - 1, ArrowRight: (chosen ?? -1) + 1, Home: 0, End: end }[event.key];
      if (event.key === "Enter") open();
      if (!points[to]) return;
      event.preventDefault();
      plot.setCursor({ left: plot.valToPos(points[to][0], "x"), top: 0 });
      choose(to);
    };
    return plot;
  }

  function redraw() {
    for (const plot of drawn) plot.destroy();
    const colors = palette();
    drawn = [...document.querySelectorAll("[data-plot]")].map((element) => draw(element, colors));
  }

  document.addEventListener("redraw", redraw);
  addEventListener("resize", () => {
    for (const plot of drawn) plot.setSize({ width: plot.root.parentElement.clientWidth, height: HEIGHT });
  });
}
