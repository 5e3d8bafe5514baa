// Paints lines and their marks onto a canvas. uPlot draws the axes around them.
"use strict";

const paint = (() => {
  // With more runs than this, only the one that is pointed at shows its checkpoints and resumes.
  const FEW = 12;

  // A canvas needs the colours that the theme's variables come to.
  function palette() {
    const probe = document.body.appendChild(document.createElement("i"));
    const resolve = (className, variable) => {
      probe.className = className;
      probe.style.color = `var(--${variable})`;
      return getComputedStyle(probe).color;
    };
    const colors = Object.fromEntries(["surface", "muted", "line", "best", "bad"].map((name) => [name, resolve("", name)]));
    colors.runs = Array.from({ length: 12 }, (_, color) => resolve(`color${color}`, "fill"));
    probe.remove();
    return colors;
  }

  // The checkpoints in view, newest first. Of a crowd that would hide the line, only those that stand out.
  function marksShown({ checkpoints }, { left, width, x }) {
    const inView = checkpoints.filter((one) => x(one.x) >= left && x(one.x) <= left + width);
    return inView.length > width / 10 ? inView.filter(({ mark }, at) => mark !== "kept" || at === 0) : inView;
  }

  // Paints in CSS pixels. `frame` has the plot's box, and the functions `x` and `y` from values to those pixels.
  class Painter {
    constructor(context, frame, colors) {
      Object.assign(this, { context, colors }, frame);
    }

    within(margin, draw) {
      const { context, left, top, width, height } = this;
      context.save();
      context.setTransform(uPlot.pxRatio, 0, 0, uPlot.pxRatio, 0, 0);
      context.beginPath();
      context.rect(left, top - margin, width, height + 2 * margin);
      context.clip();
      context.lineJoin = "bevel";
      draw(context);
      context.restore();
    }

    stroke(line, height, color, width, alpha = 1) {
      const { context } = this;
      Object.assign(context, { strokeStyle: color, lineWidth: width, globalAlpha: alpha });
      context.beginPath();
      let isJoined = false;
      for (const bucket of line) {
        const y = bucket[height];
        if (!Number.isNaN(y)) context[isJoined ? "lineTo" : "moveTo"](this.x(bucket.x), this.y(y));
        isJoined = !Number.isNaN(y);
      }
      context.stroke();
    }

    // What the line leaves out: the range of each bucket, or the points before smoothing.
    spread(line, color, alpha, isSmoothed) {
      if (line.some((bucket) => bucket.count > 1)) this.ranges(line, color, alpha, () => true);
      else if (isSmoothed) this.stroke(line, "high", color, 1, Math.min(1, alpha * 1.5));
    }

    // A spike is one bucket wide, and would be missed if it were as faint as the rest.
    spikes(line, color) {
      const extent = (bucket) => (bucket?.count > 1 ? bucket.high - bucket.low : 0);
      const usual = line.reduce((sum, bucket) => sum + (extent(bucket) || 0), 0) / line.length;
      const isSpike = (bucket, at) => extent(bucket) > 3 * Math.max(1.5 * usual, extent(line[at - 2]), extent(line[at + 2]));
      this.ranges(line, color, 0.7, (bucket, at) => isSpike(bucket, at) && this.y(bucket.low) - this.y(bucket.high) > 8);
    }

    ranges(line, color, alpha, isWanted) {
      const snap = (pixels) => Math.round(pixels * uPlot.pxRatio) / uPlot.pxRatio;
      Object.assign(this.context, { fillStyle: color, globalAlpha: alpha });
      line.forEach((bucket, at) => {
        if (Number.isNaN(bucket.high) || !isWanted(bucket, at)) return;
        const middle = this.x(bucket.x);
        const reach = (other) => (other ? Math.min(Math.abs(this.x(other.x) - middle) / 2, 4) : 1);
        const [left, right] = [snap(middle - reach(line[at - 1])), snap(middle + reach(line[at + 1]))];
        const [top, bottom] = [snap(this.y(bucket.high)), Number.isNaN(bucket.low) ? this.top + this.height : snap(this.y(bucket.low))];
        this.context.fillRect(left, top, Math.max(1, right - left), Math.max(1, bottom - top));
      });
    }

    // Every point of a sparse line, and of any other those that no stroke reaches.
    dots(line, color, isSparse) {
      const { context } = this;
      Object.assign(context, { fillStyle: color, globalAlpha: 1 });
      line.forEach(({ x, y }, at) => {
        if (Number.isNaN(y) || !(isSparse || (Number.isNaN(line[at - 1]?.y ?? NaN) && Number.isNaN(line[at + 1]?.y ?? NaN)))) return;
        context.beginPath();
        context.arc(this.x(x), this.y(y), 2, 0, 2 * Math.PI);
        context.fill();
      });
    }

    band(from, to, alpha) {
      Object.assign(this.context, { fillStyle: this.colors.bad, globalAlpha: alpha });
      this.context.fillRect(from, this.top, to - from, this.height);
    }

    rule(x, color, dashes) {
      const { context } = this;
      Object.assign(context, { strokeStyle: color, lineWidth: 1, globalAlpha: 1 });
      context.setLineDash(dashes);
      context.beginPath();
      for (const y of [this.top, this.top + this.height]) context.lineTo(Math.round(this.x(x)) + 0.5, y);
      context.stroke();
      context.setLineDash([]);
    }

    sign(text, x, color) {
      Object.assign(this.context, { fillStyle: color, globalAlpha: 1, font: "bold 12px sans-serif", textAlign: "center", textBaseline: "bottom" });
      this.context.fillText(text, x, this.top + 1);
    }

    // A value that is not finite has no height, so it gets a cross above the plot.
    troubles({ line, differences }, color, isAlone) {
      let last = -Infinity;
      for (const bucket of line) {
        const x = this.x(bucket.x);
        if (!bucket.notFinite || x - last < 6) continue;
        if (isAlone) this.band(x - 3, x + 3, 0.12);
        this.sign("×", (last = x), isAlone ? this.colors.bad : color);
      }
      for (const { x, end } of differences) {
        if (isAlone) this.band(this.x(x), this.x(end), 0.1);
        this.rule(x, this.colors.bad, [2, 2]);
        this.sign("≠", this.x(x), this.colors.bad);
      }
    }

    checkpoints(series, color) {
      const { context, colors } = this;
      for (const { x, y, mark } of marksShown(series, this).sort((a, b) => (a.mark !== "kept") - (b.mark !== "kept"))) {
        const [left, top] = [this.x(x), Number.isNaN(y) ? this.top : this.y(y)];
        const corners = { best: [[0, -7], [7, 0], [0, 7], [-7, 0]], damaged: [[0, -7], [7, 5], [-7, 5]] }[mark];
        context.beginPath();
        if (corners) for (const [x, y] of corners) context.lineTo(left + x, top + y);
        else context.arc(left, top, 4.5, 0, 2 * Math.PI);
        context.closePath();
        const fillStyle = { best: this.isAlone ? colors.best : color, damaged: colors.bad, kept: color }[mark];
        Object.assign(context, { fillStyle, strokeStyle: colors.surface, lineWidth: 1.25, globalAlpha: 1 });
        context.fill();
        context.stroke();
      }
    }

    // They are faded together, or many would add up to a dark mass.
    spreads(series, view) {
      this.within(0, (context) => {
        for (const { run, line, abandoned } of series) {
          const color = this.colors.runs[run.color];
          for (const part of abandoned) this.spread(part, this.isAlone ? this.colors.muted : color, 0.4, false);
          this.spread(line, color, this.isAlone ? 1 : 0.6, view.smoothing > 0);
        }
        Object.assign(context, { globalCompositeOperation: "destination-out", globalAlpha: 0.74 });
        context.fillRect(this.left, this.top, this.width, this.height);
      });
    }

    lines(series) {
      const { colors } = this;
      const colorOf = ({ run }) => colors.runs[run.color];
      const isFew = series.length <= FEW;
      this.within(0, (context) => {
        for (const one of series) {
          this.spikes(one.line, colorOf(one));
          for (const part of one.abandoned) {
            const color = this.isAlone ? colors.muted : colorOf(one);
            context.setLineDash([3, 2]);
            this.stroke(part, "y", color, 1, 0.8);
            context.setLineDash([]);
            this.dots(part, color, false);
          }
          if (isFew) for (const { x } of one.resumes) this.rule(x, this.isAlone ? colors.muted : colorOf(one), [4, 4]);
        }
        for (const one of series) {
          // A hairline is painted many times faster than any other.
          this.stroke(one.line, "y", colorOf(one), series.length <= 2 * FEW ? 1.5 : 1 / uPlot.pxRatio);
          this.dots(one.line, colorOf(one), isFew && one.line.length < this.width / 12);
        }
      });
      this.within(12, () => {
        for (const one of series) this.troubles(one, colorOf(one), this.isAlone);
        for (const one of isFew ? series : []) this.checkpoints(one, colorOf(one));
      });
    }

    // Brings one line to the front, over a veil that fades the others.
    highlight(one, view) {
      const color = this.colors.runs[one.run.color];
      this.within(0, (context) => {
        Object.assign(context, { fillStyle: this.colors.surface, globalAlpha: 0.55 });
        context.fillRect(this.left, this.top, this.width, this.height);
        this.spread(one.line, color, 0.2, view.smoothing > 0);
        this.spikes(one.line, color);
        for (const { x } of one.resumes) this.rule(x, color, [4, 4]);
        this.stroke(one.line, "y", color, 2);
      });
      this.within(12, () => this.checkpoints(one, color));
    }

    cursor({ x, y }, color) {
      this.within(12, (context) => {
        this.rule(x, this.colors.muted, [1, 2]);
        if (Number.isNaN(y)) return;
        Object.assign(context, { strokeStyle: color, lineWidth: 2 });
        context.beginPath();
        context.arc(this.x(x), this.y(y), 6, 0, 2 * Math.PI);
        context.stroke();
      });
    }

    selection(from, to) {
      this.within(0, (context) => {
        Object.assign(context, { fillStyle: this.colors.runs[0], globalAlpha: 0.16 });
        context.fillRect(from, this.top, to - from, this.height);
      });
    }
  }

  return { FEW, palette, marksShown, Painter };
})();
