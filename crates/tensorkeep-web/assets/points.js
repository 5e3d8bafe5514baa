// Fetches the points of one metric, and turns them into the lines that a plot draws.
"use strict";

const points = (() => {
  // A proxy may refuse a long address, and the server answers several requests at once.
  const RUNS_PER_REQUEST = 25;
  const LONGEST_QUERY = 3000;
  // Smoothing applies its weight so many times across a plot, however many points a line has.
  const SMOOTHINGS = 300;

  // How the address and the slider say that `metric` is to be shown.
  function viewOf(metric) {
    const query = new URLSearchParams(location.search);
    const [from, to] = ["from", "to"].map((name) => (query.get(name) && Number.isFinite(+query.get(name)) ? +query.get(name) : null));
    const isBackwards = from !== null && to !== null && from >= to;
    return {
      axis: ["elapsed", "time"].includes(query.get("x")) ? query.get("x") : "step",
      from: isBackwards ? null : from,
      to: isBackwards ? null : to,
      isLog: query.getAll("log").includes(metric),
      isClipped: Boolean(query.get("outliers")),
      hasAbandoned: Boolean(query.get("abandoned")),
      smoothing: Number(document.getElementById("smooth")?.value ?? 0),
    };
  }

  // What the server's answer depends on, besides the run.
  function queryOf(metric, view, buckets) {
    const query = new URLSearchParams({ metric, buckets });
    for (const name of ["from", "to"]) if (view[name] !== null) query.set(name, view[name]);
    if (view.from !== null || view.to !== null) query.set("x", view.axis);
    if (view.hasAbandoned) query.set("abandoned", "1");
    return `${query}`;
  }

  // One answer for each run, in their order.
  async function request(query, runs, signal) {
    const batches = [];
    for (const { name, isBySave } of runs) {
      const last = batches.at(-1);
      if (!last || last.length === RUNS_PER_REQUEST || last.join("").length > LONGEST_QUERY) batches.push([]);
      batches.at(-1).push(`&run=${encodeURIComponent(name)}${isBySave ? "&by=save" : ""}`);
    }
    const answers = batches.map(async (batch) => {
      const answer = await (await fetch(`points?${query}${batch.join("")}`, { signal })).json();
      if (answer.error) throw new Error(answer.error);
      return answer.runs;
    });
    return (await Promise.all(answers)).flat();
  }

  // A bucket's `x` and `y` are where it is drawn. `y` is NaN where there is nothing to draw.
  function buckets(rows, started, { axis, isLog, smoothing }, span) {
    const height = isLog ? (value) => (value > 0 ? Math.log10(value) : NaN) : (value) => value;
    let [sum, weight] = [0, 0];
    return rows.map(([first, last, time, mean, min, max, count, notFinite], at) => {
      const value = Number(mean);
      const isFinite = Number.isFinite(value);
      // A moving average, divided by its weight so that it does not start from zero.
      const gap = Math.abs(last - (rows[at - 1] ?? rows[1] ?? [0, 0])[1]) || 1;
      const decay = smoothing ** ((gap * SMOOTHINGS) / span);
      if (isFinite) [sum, weight] = [sum * decay + value * (1 - decay), weight * decay + 1 - decay];
      const smoothed = isFinite ? sum / weight : NaN;
      const x = axis === "step" ? (first + last) / 2 : (time - (axis === "elapsed" ? started : 0)) / 1000;
      [min, max] = isFinite ? [min, max] : [NaN, NaN];
      return { x, y: height(smoothed), low: height(min), high: height(max), first, last, time, value, smoothed, min, max, count, notFinite };
    });
  }

  // The position of the first bucket for which `isPast` holds, or of the last.
  function search(line, isPast) {
    let [low, high] = [0, line.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (isPast(line[middle])) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  function nearest(line, x) {
    const at = search(line, (bucket) => bucket.x >= x);
    return at > 0 && x - line[at - 1].x < line[at].x - x ? line[at - 1] : line[at];
  }

  // Where a step is on a line.
  function locate(line, step, axis) {
    const at = search(line, (bucket) => bucket.last >= step);
    const [before, after] = [line[at - 1], line[at]];
    const share = before && step < after.first ? (step - before.last) / (after.first - before.last) : 1;
    const between = (name) => (share === 1 ? after[name] : before[name] + share * (after[name] - before[name]));
    return { x: axis === "step" ? step : between("x"), y: between("y") };
  }

  function seriesOf(answers, view) {
    // The ends of a zoomed line lie outside the plot.
    const ends = view.from === null && view.to === null ? 0 : 1;
    const span = Math.max(1, ...answers.map(({ answer: { line } }) => line.at(-1 - ends)?.[1] - line[ends]?.[0] || 0));
    const hasPoints = ({ line, abandoned }) => line.length || abandoned.length;
    return answers.map(({ run, answer }) => ofRun(run, answer, view, span)).filter(hasPoints);
  }

  function ofRun(run, answer, view, span) {
    const line = buckets(answer.line, answer.started, view, span);
    const place = (step) => locate(line, step, view.axis);
    const marks = line.length ? answer : { checkpoints: [], resumes: [], differences: [] };
    return {
      run,
      line,
      unit: answer.unit,
      abandoned: view.hasAbandoned ? answer.abandoned.map((rows) => buckets(rows, answer.started, view, span)) : [],
      checkpoints: marks.checkpoints.map(([step, mark, id]) => ({ ...place(step), step, mark, id })),
      resumes: marks.resumes.map((step) => ({ ...place(step), step })),
      differences: marks.differences.map(([first, last, count, before, after]) => {
        return { x: place(first).x, end: place(last).x, first, last, count, before: Number(before), after: Number(after) };
      }),
    };
  }

  // The ranges of both axes. Unless outliers are clipped, every value in view fits.
  function boundsOf(series, view) {
    const lines = series.flatMap(({ line, abandoned }) => [line, ...abandoned]).filter((line) => line.length);
    let [left, right, bottom, top] = [Infinity, -Infinity, Infinity, -Infinity];
    for (const line of lines) {
      for (const { x, first, last } of line) {
        left = Math.min(left, view.axis === "step" ? first : x);
        right = Math.max(right, view.axis === "step" ? last : x);
      }
    }
    const margin = (right - left) / 60 || 1;
    const whole = left <= right ? [left - margin, right + margin] : [0, 1];
    const x = [view.from ?? Math.min(whole[0], (view.to ?? Infinity) - 1), view.to ?? Math.max(whole[1], (view.from ?? -Infinity) + 1)];
    for (const line of lines) {
      let inView = line.filter((bucket) => bucket.x >= x[0] && bucket.x <= x[1]);
      // A line may cross the plot between two of its points.
      if (inView.length < 2 && line[0].x <= x[1] && line.at(-1).x >= x[0]) {
        const first = search(line, (bucket) => bucket.x >= x[0]);
        inView = line.slice(Math.max(0, first - 1), first + inView.length + 1);
      }
      const heights = [];
      for (const { y, low, high } of inView) {
        for (const height of view.isClipped ? [y] : [y, low, high]) if (Number.isFinite(height)) heights.push(height);
      }
      const kept = view.isClipped ? withoutOutliers(heights) : heights;
      for (const height of kept) [bottom, top] = [Math.min(bottom, height), Math.max(top, height)];
    }
    return { x, y: axes.padded(bottom, top, 0.06) };
  }

  // Leaves out what lies far beyond the middle nine tenths.
  function withoutOutliers(heights) {
    const sorted = Float64Array.from(heights).sort();
    const [low, high] = [0.05, 0.95].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
    return sorted.filter((height) => height >= low - (high - low) / 4 && height <= high + (high - low) / 4);
  }

  return { viewOf, queryOf, request, search, nearest, seriesOf, boundsOf };
})();
