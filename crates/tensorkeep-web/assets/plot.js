// Brings each .plot to life: it keeps its points up to date, and answers the pointer and the keys.
"use strict";

{
  const { element, setText } = words;
  const plots = new Map();
  let runs = [];
  let colors;
  // The run whose name is under the pointer.
  let pointedAt = null;

  // All plots share one zoom, and it is in the address.
  function zoom(range) {
    const query = new URLSearchParams(location.search);
    ["from", "to"].forEach((name, at) => (range ? query.set(name, range[at]) : query.delete(name)));
    if (`${query}` !== `${new URLSearchParams(location.search)}`) navigate(query, true);
  }

  class Plot {
    // By run: its last answer, and what was asked.
    answers = new Map();
    series = [];
    // The point that is read, as a run and a step, so that it outlasts new points.
    chosen = null;
    isVisible = false;

    constructor(figure) {
      this.figure = figure;
      this.metric = decodeURIComponent(figure.dataset.metric);
      this.box = figure.querySelector(".canvas");
      this.overlay = element("canvas", "overlay");
      this.tip = Object.assign(element("div", "tip"), { hidden: true });
      this.message = element("p", "state");
      this.box.append(this.overlay, this.message, this.tip);
      this.box.onpointerdown = (event) => this.press(event);
      this.box.onpointermove = (event) => this.move(event);
      this.box.onpointerup = (event) => this.release(event);
      this.box.onpointercancel = () => this.endDrag();
      this.box.onpointerleave = ({ pointerType }) => pointerType === "mouse" && !this.drag && this.choose(null);
      this.box.onblur = () => this.choose(null);
      this.box.ondblclick = () => zoom(null);
      this.box.onkeydown = (event) => this.key(event);
      this.watchers = [
        new IntersectionObserver((changes) => ((this.isVisible = changes.at(-1).isIntersecting), this.update()), { rootMargin: "300px" }),
        new ResizeObserver(() => this.update()),
      ];
      for (const watcher of this.watchers) watcher.observe(this.box);
    }

    destroy() {
      for (const watcher of this.watchers) watcher.disconnect();
      this.loading?.controller.abort();
      this.chart?.destroy();
    }

    // Draws what it has at once, and fetches what has changed. A plot that is far out of view does neither.
    update() {
      if (!this.isVisible || this.drag || !this.box.clientWidth) return;
      const view = points.viewOf(this.metric);
      // In steps, so that not every resize asks again.
      const buckets = 100 * Math.ceil(this.box.clientWidth / (runs.length > 12 ? 300 : 200));
      const query = points.queryOf(this.metric, view, buckets);
      const stale = runs.filter(({ name, version }) => this.answers.get(name)?.asked !== query + version);
      if (stale.length && this.loading?.query !== query) this.load(query, stale);
      this.draw(view);
      words.caption(this);
      this.box.ariaBusy = stale.length > 0;
    }

    async load(query, stale) {
      this.loading?.controller.abort();
      const controller = new AbortController();
      this.loading = { query, controller };
      try {
        const answers = await points.request(query, stale, controller.signal);
        if (controller.signal.aborted) return;
        stale.forEach(({ name, version }, at) => this.answers.set(name, { ...answers[at], asked: query + version }));
        this.loading = null;
        this.update();
      } catch (error) {
        if (controller.signal.aborted) return;
        this.loading = null;
        this.drawn = null;
        setText(this.message, `The points could not be fetched: ${error.message}`);
        setTimeout(() => this.figure.isConnected && this.update(), 5000);
      }
    }

    draw(view) {
      const known = runs.filter(({ name }) => this.answers.has(name));
      const size = { width: this.box.clientWidth, height: this.box.clientHeight };
      const drawn = JSON.stringify([view, size, colors, known.map((run) => [run, this.answers.get(run.name).asked])]);
      if (drawn === this.drawn || !known.length) return;
      Object.assign(this, { drawn, view });
      this.series = points.seriesOf(known.map((run) => ({ run, answer: this.answers.get(run.name) })), view);
      this.bounds = points.boundsOf(this.series, view);
      const kind = JSON.stringify([view.axis, colors]);
      if (kind !== this.kind) {
        this.chart?.destroy();
        Object.assign(this, { kind, chart: this.newChart(size) });
      }
      this.chart.batch(() => {
        this.chart.setSize(size);
        this.chart.setData([this.bounds.x, this.bounds.y]);
      });
      words.remark(this);
    }

    newChart(size) {
      const ticks = (most) => {
        const values = (this.view.isLog ? axes.logTicks : axes.linearTicks)(...this.bounds.y, most);
        return axes.labels(values).map((label, at) => ({ label, at: this.view.isLog ? Math.log10(values[at]) : values[at] }));
      };
      // uPlot is given heights from 0 to 1, since it cannot take every range that a float can.
      const share = (y) => (y / 2 - this.bounds.y[0] / 2) / (this.bounds.y[1] / 2 - this.bounds.y[0] / 2);
      const font = `11px ${getComputedStyle(this.box).fontFamily}`;
      const drawBelow = (chart) => {
        const [left, top, width, height] = ["left", "top", "width", "height"].map((side) => chart.bbox[side] / uPlot.pxRatio);
        const [from, to] = this.bounds.x;
        const x = (value) => left + ((value - from) / (to - from)) * width;
        // A canvas gives up on a line that leads very far outside it.
        const y = (value) => top + (1 - Math.max(-1e3, Math.min(share(value), 1e3))) * height;
        this.frame = { left, top, width, height, x, y, isAlone: runs.length === 1 };
        new paint.Painter(chart.ctx, this.frame, colors).spreads(this.series, this.view);
      };
      const drawAbove = (chart) => {
        new paint.Painter(chart.ctx, this.frame, colors).lines(this.series);
        this.show();
      };
      const options = {
        ...size,
        padding: [14, 14, 0, 0],
        legend: { show: false },
        cursor: { show: false },
        scales: { x: { time: this.view.axis === "time", range: () => this.bounds.x }, y: { range: () => [0, 1] } },
        axes: axes.options(this.view.axis, colors, font, (most) => ticks(most).map(({ at, label }) => ({ at: share(at), label }))),
        series: [{}, { paths: () => null, points: { show: false } }],
        hooks: { drawClear: [drawBelow], draw: [drawAbove] },
      };
      return new uPlot(options, [this.bounds.x, this.bounds.y], (chart, ready) => (this.box.prepend(chart.root), ready()));
    }

    // The chosen point as it is now.
    current() {
      const series = this.series.find(({ run, line }) => run.name === this.chosen?.run && line.length);
      if (!series) return null;
      const { step } = this.chosen;
      const at = points.search(series.line, (bucket) => bucket.last >= step);
      const [bucket, checkpoint] = [series.line[at], series.checkpoints.find((one) => one.step === step)];
      const { x } = checkpoint ?? bucket;
      return x >= this.bounds.x[0] && x <= this.bounds.x[1] ? { series, bucket, checkpoint } : null;
    }

    choose(series, step) {
      this.chosen = series && { run: series.run.name, step };
      this.show();
    }

    // Draws what lies over the lines, and puts the chosen point into words.
    show() {
      if (!this.frame) return;
      const current = this.current();
      const front = this.series.find(({ run }) => run.name === pointedAt) ?? current?.series;
      // An overlay takes as much memory as the plot, so it has a size only while it is used.
      const scale = front || this.drag ? uPlot.pxRatio : 0;
      Object.assign(this.overlay, { width: this.box.clientWidth * scale, height: this.box.clientHeight * scale });
      const painter = new paint.Painter(this.overlay.getContext("2d"), this.frame, colors);
      if (front && this.series.length > 1) painter.highlight(front, this.view);
      if (this.drag?.isZoom) painter.selection(this.drag.from, this.drag.to);
      else if (current) painter.cursor(current.checkpoint ?? current.bucket, colors.runs[current.series.run.color]);
      this.box.classList.toggle("link", Boolean(current && this.isOnMark));

      words.caption(this);
      this.tip.hidden = !current || Boolean(this.drag?.isZoom);
      if (!this.tip.hidden) words.explain(this, current);
    }

    position({ clientX, clientY }) {
      const { left, top } = this.box.getBoundingClientRect();
      return [Math.max(this.frame.left, Math.min(clientX - left, this.frame.left + this.frame.width)), clientY - top];
    }

    valueAt(left) {
      const [from, to] = this.bounds.x;
      return from + ((left - this.frame.left) / this.frame.width) * (to - from);
    }

    point(left, top) {
      const { x, y } = this.frame;
      const distance = (place) => Math.hypot(x(place.x) - left, (Number.isNaN(place.y) ? this.frame.top : y(place.y)) - top);
      // A spike can be pointed at too, but a line that is near wins.
      const toRange = (bucket) => 8 + Math.hypot(x(bucket.x) - left, Math.max(0, y(bucket.high) - top, top - y(bucket.low))) || Infinity;
      const [from, to] = this.bounds.x;
      const candidates = this.series.filter(({ line }) => line.length).flatMap((series) => {
        const buckets = [-4, 0, 4].map((shift) => points.nearest(series.line, this.valueAt(left + shift)));
        // A checkpoint draws the pointer to itself, unless it is one of a crowd that is not drawn.
        const isDrawn = this.series.length <= paint.FEW || series.run.name === this.chosen?.run;
        const marks = isDrawn ? paint.marksShown(series, this.frame).filter((mark) => distance(mark) < 8) : [];
        const onMarks = marks.map((mark) => ({ series, step: mark.step, far: distance(mark) - 100 }));
        const inView = buckets.filter((bucket) => bucket.x >= from && bucket.x <= to);
        return [...onMarks, ...inView.map((bucket) => ({ series, step: bucket.last, far: Math.min(distance(bucket), toRange(bucket)) }))];
      });
      const [best] = candidates.sort((a, b) => a.far - b.far);
      this.isOnMark = best?.far < 0;
      this.choose(best?.series, best?.step);
    }

    press(event) {
      if (event.button !== 0 || !this.frame) return;
      const [from] = this.position(event);
      // A finger has no hover, so its first tap only reads.
      this.drag = { from, to: from, isZoom: false, opens: this.isOnMark && this.current()?.checkpoint?.id };
      this.box.setPointerCapture(event.pointerId);
    }

    move(event) {
      if (!this.frame) return;
      const [left, top] = this.position(event);
      if (!this.drag) return this.point(left, top);
      this.drag.to = left;
      this.drag.isZoom ||= Math.abs(left - this.drag.from) > 6;
      this.show();
    }

    release(event) {
      if (!this.drag) return;
      const { from, to, isZoom, opens } = this.drag;
      const range = [Math.min(from, to), Math.max(from, to)].map((left) => this.valueAt(left));
      if (!isZoom) this.point(...this.position(event));
      this.endDrag();
      if (isZoom && Math.abs(to - from) > 2) this.zoomTo(...range);
      else if (!isZoom && this.isOnMark && opens === this.current()?.checkpoint?.id) this.open();
    }

    endDrag() {
      this.drag = null;
      this.show();
      this.update();
    }

    zoomTo(from, to) {
      const scale = this.view.axis === "step" ? 1 : 1000;
      const [low, high] = [Math.floor(from * scale), Math.ceil(to * scale)];
      zoom([low / scale, Math.max(high, low + 2) / scale]);
    }

    open() {
      const checkpoint = this.current()?.checkpoint;
      if (checkpoint) location.assign(`checkpoint?ref=${checkpoint.id}`);
    }

    key(event) {
      const drawn = this.series.filter(({ line }) => line.length);
      if (event.ctrlKey || event.metaKey || event.altKey || !drawn.length) return;
      const { series = drawn[0], bucket } = this.current() ?? {};
      const [from, to] = this.bounds.x;
      const stops = (event.shiftKey ? series.checkpoints : series.line).filter(({ x }) => x >= from && x <= to);
      const steps = stops.map((stop) => stop.step ?? stop.last).sort((a, b) => a - b);
      const go = (step) => step !== undefined && this.choose(series, step);
      const turn = (by) => this.choose(drawn.at((drawn.indexOf(series) + by) % drawn.length), this.chosen?.step ?? steps.at(-1));
      const middle = bucket?.x ?? (from + to) / 2;
      const scale = (by) => this.zoomTo(middle - (middle - from) * by, middle + (to - middle) * by);
      const action = {
        ArrowLeft: () => go(steps.findLast((step) => step < (this.chosen?.step ?? Infinity))),
        ArrowRight: () => go(steps.find((step) => step > (this.chosen?.step ?? -1))),
        Home: () => go(steps[0]),
        End: () => go(steps.at(-1)),
        ArrowUp: () => turn(-1),
        ArrowDown: () => turn(1),
        Enter: () => this.open(),
        "+": () => scale(0.25),
        "-": () => scale(4),
        Escape: () => zoom(null),
      }[event.key];
      if (!action) return;
      event.preventDefault();
      action();
    }
  }

  function redraw() {
    runs = JSON.parse(document.getElementById("plots")?.dataset.runs ?? "[]");
    colors = paint.palette();
    const weight = document.getElementById("weight");
    if (weight) setText(weight, Number(document.getElementById("smooth").value).toFixed(2));
    for (const [figure, plot] of plots) {
      if (figure.isConnected) continue;
      plot.destroy();
      plots.delete(figure);
    }
    for (const figure of all(".plot")) if (!plots.has(figure)) plots.set(figure, new Plot(figure));
    for (const plot of plots.values()) plot.update();
  }

  document.addEventListener("redraw", redraw);
  document.addEventListener("input", ({ target }) => target.id === "smooth" && redraw());

  // Pointing at a run's name brings its lines to the front.
  document.addEventListener("pointerover", ({ target }) => {
    const key = target.closest("[data-run]")?.dataset.run;
    const name = key === undefined ? null : decodeURIComponent(key);
    if (name === pointedAt) return;
    pointedAt = name;
    for (const plot of plots.values()) if (plot.isVisible) plot.show();
  });
}
