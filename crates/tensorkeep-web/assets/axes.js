// The ranges, ticks and labels of a plot's axes. A log scale is a linear one of the values' logarithms.
"use strict";

const axes = (() => {
  const SUFFIXES = ["", "K", "M", "B", "T"];
  const DECIMAL = Array.from({ length: 57 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
  const minutes = [1, 2, 5, 10, 15, 30];
  const SECONDS = [
    ...DECIMAL.slice(0, 9).map((step) => step / 1000),
    ...[1, 60].flatMap((unit) => minutes.map((step) => step * unit)),
    ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
    ...DECIMAL.slice(0, 15).map((days) => days * 86400),
  ];
  const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 20 });
  const round = (value, digits) => Number(value.toPrecision(digits));
  const isExtreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e15);
  const spell = (value) => (isExtreme(value) ? value.toExponential().replace("+", "") : whole.format(value));

  // A value for a reader, to five digits.
  function number(value) {
    if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
    return spell(Math.abs(value) >= 1e5 && !isExtreme(value) ? Math.round(value) : round(value, 5));
  }

  // Each label is the exact value of its tick, so no two are alike. They are short where all can be.
  function labels(ticks) {
    const values = ticks.map((tick) => round(tick, 14));
    const short = (value) => {
      const power = Math.max(0, Math.floor(Math.log10(Math.abs(value)) / 3));
      return isExtreme(value) ? spell(value) : spell(round(value / 1000 ** power, 14)) + SUFFIXES[power];
    };
    if (values.some(isExtreme) && values.every((value) => Math.abs(value) < 1e-2)) {
      return values.map((value) => (value ? value.toExponential() : "0"));
    }
    return values.map(values.every((value) => round(value, 4) === value) ? short : spell);
  }

  function duration(seconds) {
    const time = Math.round(Math.abs(seconds) * 1000);
    const parts = [Math.floor(time / 864e5), Math.floor(time / 36e5) % 24, Math.floor(time / 6e4) % 60, (time % 6e4) / 1000];
    const text = parts.flatMap((amount, at) => (amount ? amount + "dhms"[at] : [])).join(" ");
    return (seconds < 0 && text ? "-" : "") + (text || "0");
  }

  // At most `most` round values.
  function linearTicks(low, high, most) {
    const least = high / most - low / most;
    const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((step) => step >= least);
    const first = Math.ceil(low / step);
    return Array.from({ length: most + 1 }, (_, at) => (first + at) * step + 0).filter((tick) => tick <= high);
  }

  // As values, not as their logarithms.
  function logTicks(low, high, most) {
    if (high - low < 1) return linearTicks(10 ** low, 10 ** high, Math.max(2, most - 2));
    const digits = (high - low) * 3 <= most ? [1, 2, 5] : (high - low) * 2 <= most ? [1, 3] : [1];
    const every = Math.ceil((high - low) / most);
    const ticks = [];
    for (let power = Math.floor(low / every) * every; power <= high; power += every) {
      ticks.push(...digits.map((digit) => Number(`${digit}e${power}`)));
    }
    return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
  }

  // With a margin, and never so narrow that a float cannot tell its ticks apart.
  function padded(low, high, share) {
    if (!(low <= high)) return [0, 1];
    const size = Math.max(Math.abs(low), Math.abs(high));
    const margin = high - low > size * 1e-11 && size > 1e-290 ? high * share - low * share : size > 1e-290 ? size / 20 : 1;
    return [Math.max(low - margin, -8e307), Math.min(high + margin, 8e307)];
  }

  // uPlot's options for both axes. `vertical` returns the ticks as { at, label }, for a number of them.
  function options(axis, colors, font, vertical) {
    const shared = { stroke: colors.muted, font, ticks: { show: false }, gap: 6 };
    const width = (texts) => 6.8 * Math.max(0, ...texts.map((text) => text.length));
    const horizontal = {
      step: { incrs: DECIMAL, values: (_, ticks) => labels(ticks) },
      elapsed: { incrs: SECONDS, values: (_, ticks) => ticks.map(duration) },
      time: { size: 40 },
    }[axis];
    // The labels of a deep zoom are long.
    const space = (_, __, low, high) => (axis === "time" ? 84 : high > (high - low) * 20 ? 16 + width([number(high * 10)]) + (axis === "elapsed" ? 40 : 0) : 64);
    let ticks = [];
    return [
      { ...shared, size: 26, space, grid: { show: false }, ...horizontal },
      {
        ...shared,
        grid: { stroke: colors.line, width: 1 },
        splits: (plot) => (ticks = vertical(Math.min(10, Math.floor((plot.height - 40) / 28)))).map((tick) => tick.at),
        values: () => ticks.map((tick) => tick.label),
        size: (_, texts) => Math.max(44, 12 + width(texts ?? [])),
      },
    ];
  }

  return { number, labels, duration, linearTicks, logTicks, padded, options };
})();
