// What a plot says in words: its caption, its remarks, and the box that explains a chosen point.
"use strict";

const words = (() => {
  const LISTED = 8;

  function element(name, className, ...children) {
    const made = Object.assign(document.createElement(name), { className });
    made.append(...children);
    return made;
  }

  // Leaves equal text alone, since it may be selected.
  function setText(target, text) {
    if (target.textContent !== text) target.textContent = text;
  }

  function where({ first, last }, unit) {
    return first === last ? `${unit} ${axes.number(first)}` : `${unit}s ${axes.number(first)}–${axes.number(last)}`;
  }

  function reading({ series, bucket, checkpoint }) {
    const value = `${bucket.count > 1 ? "≈ " : ""}${axes.number(bucket.value)}`;
    return `${value} at ${series.unit} ${axes.number(checkpoint?.step ?? bucket.last)}${checkpoint ? `, ${checkpoint.mark}` : ""}`;
  }

  function differenceText(difference) {
    const { count, first, before, after } = difference;
    const [was, is] = axes.number(before) === axes.number(after) ? [before, after] : [before, after].map(axes.number);
    return `The replay gave ${count === 1 ? "another value" : `${axes.number(count)} other values`} in ${where(difference, "step")}. Step ${axes.number(first)} gave ${was}, then ${is}.`;
  }

  function caption(plot) {
    const current = plot.current();
    setText(plot.figure.querySelector("output"), current ? reading(current) : resting(plot));
  }

  // The last point of a run that is plotted alone. Its last bucket would give only a mean.
  function resting(plot) {
    const [step, value] = plot.figure.dataset.last?.split(" ").map(Number) ?? [];
    if (step !== undefined) return `${axes.number(value)} at step ${axes.number(step)}`;
    const [series] = plot.series;
    return series?.unit === "save" ? reading({ series, bucket: series.line.at(-1) }) : "";
  }

  // Says in words what the picture marks or cannot show.
  function remark(plot) {
    const sum = (amount) => plot.series.reduce((total, { line }) => line.reduce((total, bucket) => total + amount(bucket), total), 0);
    const notFinite = sum((bucket) => bucket.notFinite);
    const differences = plot.series.flatMap(({ run, differences }) => differences.map((one) => `${run.label}: ${differenceText(one)}`));
    const remarks = [
      differences.length && ["bad", "replay differs", differences.slice(0, LISTED).join("\n")],
      notFinite && ["bad", `${axes.number(notFinite)} not finite`, "NaN and infinity are marked with a cross above the plot"],
      plot.view.isLog && sum((bucket) => bucket.min <= 0) && ["faint", "≤ 0 left out", "A log scale cannot show them"],
    ].filter(Boolean);
    if (`${remarks}` !== plot.remarks) {
      const badges = remarks.map(([tone, text, title]) => Object.assign(element("span", `badge ${tone}`, text), { title }));
      plot.figure.querySelector(".remarks").replaceChildren(...badges);
      plot.remarks = `${remarks}`;
    }
    const [from, to] = plot.bounds.x;
    const hasAny = plot.series.some(({ line, abandoned }) => [line, ...abandoned].some((part) => part[0]?.x <= to && part.at(-1).x >= from));
    setText(plot.message, hasAny ? "" : "No points here");
  }

  // Lists the lines that pass nearest to the chosen point.
  function explain(plot, { series, bucket, checkpoint }) {
    const beside = plot.series.flatMap((one) => {
      if (one === series) return { one, bucket };
      return one.line[0]?.x <= bucket.x && bucket.x <= one.line.at(-1).x ? { one, bucket: points.nearest(one.line, bucket.x) } : [];
    });
    const distance = (other) => (other.one === series ? -1 : Math.abs(other.bucket.y - bucket.y) || 0);
    const listed = beside.sort((a, b) => distance(a) - distance(b)).slice(0, LISTED);
    const isSmoothed = plot.view.smoothing > 0;
    const hasRanges = listed.some((other) => other.bucket.count > 1);
    const row = (className, cells) => element("tr", className, ...cells.filter((cell) => cell !== false).map((cell) => element("td", "", cell)));
    const rows = listed.sort((a, b) => b.bucket.y - a.bucket.y).map(({ one, bucket }) => {
      const name = element("span", `series color${one.run.color}`, element("span", "clipped", one.run.label));
      const range = hasRanges && (bucket.count > 1 ? `${axes.number(bucket.min)} – ${axes.number(bucket.max)}` : "");
      return row(one === series ? "chosen" : "", [name, isSmoothed && axes.number(bucket.smoothed), axes.number(bucket.value), range]);
    });
    const { started } = plot.answers.get(series.run.name);
    const when = plot.view.axis === "elapsed" ? axes.duration(Math.round((bucket.time - started) / 100) / 10) : new Date(bucket.time).toLocaleString();
    const isNear = (from, to = from) => plot.frame.x(from) - 6 <= plot.frame.x(bucket.x) && plot.frame.x(bucket.x) <= plot.frame.x(to) + 6;
    const notes = [
      beside.length > LISTED && `and ${beside.length - LISTED} more runs`,
      bucket.count > 1 && bucket.notFinite > 0 && `${axes.number(bucket.notFinite)} of these points are not finite.`,
      ...series.resumes.filter(({ x }) => isNear(x)).slice(0, 3).map(({ step }) => `Resumed at step ${axes.number(step)}.`),
      ...series.differences.filter(({ x, end }) => isNear(x, end)).slice(0, 3).map(differenceText),
      checkpoint && `Checkpoint at ${series.unit} ${axes.number(checkpoint.step)}, ${checkpoint.mark}.`,
    ];
    plot.tip.replaceChildren(
      element("p", "", element("strong", "", where(bucket, series.unit)), ` · ${when}`),
      element("table", "", row("head", ["", isSmoothed && "smoothed", hasRanges ? "mean" : "value", hasRanges && "range"]), ...rows),
      ...notes.filter(Boolean).map((note) => element("p", "", note)),
    );
    // Below the plot if there is room, so that it hides no line.
    const { left, top, bottom } = plot.box.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = plot.tip;
    const x = Math.max(8, Math.min(left + plot.frame.x(bucket.x) - width / 2, document.documentElement.clientWidth - width - 8));
    const y = bottom + height < innerHeight ? bottom : top - 36 > height ? top - 36 - height : innerHeight - height - 8;
    Object.assign(plot.tip.style, { left: `${x - left}px`, top: `${y - top}px` });
  }

  return { element, setText, caption, remark, explain };
})();
