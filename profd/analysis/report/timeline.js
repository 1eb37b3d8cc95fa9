// Draws the plots of timeline.py with uPlot. A timeline's plots share their cursor and their zoom.
"use strict";

const AXIS_WIDTH = 70; // px; the same in every plot, so that they line up
const HEIGHTS = { steps: 230, lines: 120 }; // px
const RANK_HEIGHT = [5, 22]; // px, at least and at most
const KEY_STEPS = 100; // presses of an arrow key that cross a plot
const ZOOM_FACTOR = 2;

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const stepped = uPlot.paths.stepped({ align: 1 });

// The index of the value that holds at a time, or null.
function indexAt(xs, time) {
  const index = xs.findLastIndex((x) => x <= time);
  return index >= 0 && index < xs.length - 1 ? index : null;
}

// Each kind of plot gives uPlot's data and options, and the entries of its key at an index.
const KINDS = {
  lines(plot) {
    const highest = (max) => (plot.unit === "%" ? Math.max(max, 100) : max * 1.08 || 1);
    return {
      data: plot.series.map(({ y }) => y),
      series: plot.series.map((_, n) => ({ stroke: () => color(`line${n}`), width: 1.5, paths: stepped })),
      range: (_, min, max) => [0, highest(max)],
      key: (index) => plot.series.map(({ label, y }, n) => [`line${n}`, label, y[index]]),
    };
  },

  steps(plot, timeline) {
    // Each phase is drawn up to the sum of those below it, and the highest first.
    let below = plot.x.map(() => 0);
    const sums = plot.series.map(({ y }) => (below = y.map((value, i) => (value == null ? null : below[i] + value))));
    const areas = plot.series.map(({ label }) => ({ fill: () => color(label), width: 0, paths: stepped }));
    const totals = sums.at(-1);
    const peaks = totals.map((total, i) => plot.slowest[i] ?? total);
    // A few very slow steps would flatten all the others, so the axis may end below them.
    function range() {
      const [from, to] = timeline.window;
      const shown = totals.filter((total, i) => total != null && plot.x[i + 1] > from && plot.x[i] < to);
      shown.sort((a, b) => a - b);
      const high = shown[Math.ceil(0.95 * (shown.length - 1))];
      return [0, 1.1 * Math.min(shown.at(-1), 2 * high) || 1];
    }
    function draw(u) {
      u.ctx.fillStyle = color("alarm");
      peaks.forEach((peak, i) => {
        if (plot.slowest[i] == null && !(peak > u.scales.y.max)) return;
        const radius = 3 * devicePixelRatio;
        const top = Math.max(u.valToPos(peak, "y", true), u.bbox.top + radius);
        u.ctx.beginPath();
        u.ctx.arc(u.valToPos((plot.x[i] + plot.x[i + 1]) / 2, "x", true), top, radius, 0, 2 * Math.PI);
        u.ctx.fill();
      });
    }
    // uPlot leaves out a value that a gap follows, so the last of each stretch is repeated.
    const closed = sums.map((sum) => sum.map((value, i) => value ?? sum[i - 1] ?? null));
    for (const area of areas) area.gaps = (u) => gapsOf(u, plot.x, sums[0]);
    return {
      data: closed.toReversed(),
      series: areas.toReversed(),
      range,
      draw,
      key: (index, u) => [
        ...plot.series.map(({ label, y }) => [label, label === "other" && plot.series.length === 1 ? "mean" : label, y[index]]),
        ...(plot.series.length > 1 && index != null ? [[null, "total", totals[index]]] : []),
        ...(plot.slowest.some((each) => each != null) ? [["alarm", "a slow one", plot.slowest[index]]] : []),
        ...(totals.some((each) => each > u.scales.y.max) ? [["alarm", "off the scale, at the top"]] : []),
        ...(plot.numbers[index] == null ? [] : [[null, `from ${plot.noun} ${plot.numbers[index]}`]]),
      ],
    };
  },

  ranks(plot) {
    const [low, high] = plot.scale;
    const count = plot.series.length;
    function draw(u) {
      const { ctx, bbox } = u;
      ctx.fillStyle = color("hot");
      plot.series.forEach(({ y }, row) => {
        const [top, bottom] = [row, row + 1].map((edge) => Math.round(bbox.top + (bbox.height * edge) / count));
        y.slice(0, -1).forEach((value, i) => {
          if (value == null) return;
          const [left, right] = [plot.x[i], plot.x[i + 1]].map((x) => Math.round(u.valToPos(x, "x", true)));
          ctx.globalAlpha = Math.min(Math.max((value - low) / (high - low), 0.06), 1);
          ctx.fillRect(left, top, right - left, bottom - top - 1);
        });
      });
    }
    function key(index, u) {
      const scale = [[null, `faintest ${formatted(low, "s")} or less, strongest ${formatted(high, "s")} or more`]];
      const rows = plot.series.toSorted((a, b) => b.y[index] - a.y[index]);
      if (rows[0].y[index] == null) return scale;
      const pointed = plot.series[Math.floor(u.posToVal(u.cursor.top, "y"))];
      const entries = [[null, `the slowest is ${rows[0].label}`, rows[0].y[index]]];
      return pointed && u.over.matches(":hover") ? [[null, pointed.label, pointed.y[index]], ...entries] : entries;
    }
    const labelled = Math.ceil(count / 16); // every so many rows
    return {
      data: [plot.x.map(() => null)],
      series: [{}],
      height: count * Math.min(Math.max(Math.floor(240 / count), RANK_HEIGHT[0]), RANK_HEIGHT[1]) + 40,
      range: [0, count],
      direction: -1,
      axis: {
        splits: () => plot.series.map((_, row) => row + 0.5).filter((_, row) => row % labelled === 0),
        values: (_, splits) => splits.map((split) => plot.series[Math.floor(split)].label),
        grid: { show: false },
      },
      draw,
      key,
    };
  },
};

// The pixels between a value that is missing and the next, as uPlot takes gaps.
function gapsOf(u, xs, values) {
  const pixel = (x) => Math.round(u.valToPos(x, "x", true));
  return xs.slice(0, -1).flatMap((x, i) => (values[i] == null ? [[pixel(x), pixel(xs[i + 1])]] : []));
}

class Timeline {
  constructor(container) {
    this.data = dataOf(container);
    this.plots = [];
    this.window = [0, this.data.length];
    this.sync = uPlot.sync(`timeline${Timeline.count++}`);
    const [main, extra] = container.querySelectorAll(".plots");
    for (const plot of this.data.plots) this.add(plot, plot.is_extra ? extra : main);
    extra.parentElement.hidden = !extra.children.length;
    extra.parentElement.open = !main.children.length;

    const actions = { in: () => this.zoomBy(1 / ZOOM_FACTOR), out: () => this.zoomBy(ZOOM_FACTOR), reset: () => this.reset() };
    for (const button of container.querySelectorAll("[data-zoom]")) button.addEventListener("click", actions[button.dataset.zoom]);
    for (const button of container.closest("section").querySelectorAll("[data-span]")) {
      button.addEventListener("click", () => {
        const { from, to } = this.data.spans.find(({ number }) => number === Number(button.dataset.span));
        const margin = Math.max((to - from) / 4, this.data.length / 20);
        this.show(from - margin, to + margin);
        container.querySelector("figure").focus({ preventScroll: true });
        container.scrollIntoView();
      });
    }
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plots.forEach((u) => u.redraw()));
  }

  static count = 0;

  add(plot, parent) {
    const kind = KINDS[plot.kind](plot, this);
    const key = element("ul", { className: "key" });
    const figure = element("figure", { tabIndex: 0, ariaLabel: plot.title }, element("figcaption", {}, element("b", {}, plot.title), key));
    parent.append(figure);
    const style = { stroke: () => color("faint"), grid: { stroke: () => color("rule"), width: 1 }, ticks: { show: false } };
    const options = {
      width: parent.clientWidth || 800,
      height: kind.height ?? HEIGHTS[plot.kind],
      padding: [8, 30, 0, 0],
      legend: { show: false },
      cursor: { sync: { key: this.sync.key }, y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => this.reset() } },
      scales: { x: { time: false, range: () => this.window }, y: { range: kind.range, dir: kind.direction ?? 1 } },
      axes: [
        { ...style, size: 24, space: 110, splits: (u, _, min, max) => this.ticks(min, max, u.bbox.width / devicePixelRatio), values: (_, ticks) => ticks.map((tick) => this.clock(tick)) },
        { ...style, size: AXIS_WIDTH, space: 28, values: (_, ticks) => ticks.map((tick) => formatted(tick, plot.unit)), ...kind.axis },
      ],
      series: [{}, ...kind.series.map((series) => ({ points: { show: false }, ...series }))],
      hooks: {
        draw: [(u) => this.drawWithin(u, kind.draw), (u) => this.drawWithin(u, () => this.drawSpans(u))],
        setCursor: [(u) => this.showKey(u, plot, kind, key)],
        setSelect: [(u) => this.zoomToSelection(u)],
      },
    };
    const u = new uPlot(options, [plot.x, ...kind.data], figure);
    this.plots.push(u);
    this.showKey(u, plot, kind, key);
    figure.addEventListener("keydown", (event) => this.onKey(event, u));
    new ResizeObserver(() => parent.clientWidth && u.setSize({ width: parent.clientWidth, height: u.height })).observe(parent);
  }

  // Round times of day, at least 110 px apart.
  ticks(min, max, width) {
    const gaps = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
    const minGap = ((max - min) * 110) / width;
    const gap = gaps.find((each) => each >= minGap) ?? 86400 * Math.ceil(minGap / 86400);
    const origin = this.data.start + this.data.utc_offset;
    const first = Math.ceil((origin + min) / gap) * gap - origin;
    return Array.from({ length: Math.floor((max - first) / gap) + 1 }, (_, n) => first + n * gap);
  }

  clock(time) {
    const length = this.window[1] - this.window[0];
    const text = new Date(Math.round(1000 * (this.data.start + this.data.utc_offset + time))).toISOString();
    return length > 86400 ? text.slice(5, 16).replace("T", " ") : text.slice(11, length < 20 ? 23 : 19).replace(".000", "");
  }

  drawWithin(u, draw) {
    const { ctx, bbox } = u;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    draw?.(u);
    ctx.restore();
  }

  // Shades each finding's time, and numbers it as the list of findings does.
  drawSpans(u) {
    const { ctx, bbox } = u;
    const size = 16 * devicePixelRatio;
    Object.assign(ctx, { font: `bold ${0.7 * size}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
    let taken = -Infinity; // up to where the last number reaches
    for (const { number, from, to } of this.data.spans.toSorted((a, b) => a.from - b.from)) {
      if (to < this.window[0] || from > this.window[1]) continue;
      const [left, right] = [from, to].map((time) => Math.min(Math.max(u.valToPos(time, "x", true), bbox.left), bbox.left + bbox.width - 2));
      Object.assign(ctx, { fillStyle: color("hot"), globalAlpha: 0.07 });
      ctx.fillRect(left, bbox.top, right - left, bbox.height);
      ctx.globalAlpha = 1;
      ctx.fillRect(left, bbox.top, 1.5 * devicePixelRatio, bbox.height);
      const at = Math.min(Math.max(left, taken), bbox.left + bbox.width - size);
      ctx.fillRect(at, bbox.top, size, size);
      ctx.fillStyle = color("paper");
      ctx.fillText(number, at + size / 2, bbox.top + size / 2);
      taken = at + size + 1;
    }
  }

  showKey(u, plot, kind, key) {
    const time = u.cursor.left >= 0 ? u.posToVal(u.cursor.left, "x") : null;
    const index = time == null ? null : indexAt(plot.x, time);
    const entries = kind.key(index, u).map(([name, label, value]) => {
      const entry = element("li", {}, value == null ? label : `${label}: ${formatted(value, plot.unit)}`);
      if (name) entry.prepend(element("i", { style: `background: var(--${name})` }));
      return entry;
    });
    key.replaceChildren(...entries, ...(time == null ? [] : [element("li", { className: "faint" }, `at ${this.clock(time)}`)]));
    // It never shrinks again, or the plots below it would jump under the pointer.
    key.style.minHeight = `${key.offsetHeight}px`;
  }

  onKey(event, u) {
    const width = u.over.clientWidth;
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const factor = { "+": 1 / ZOOM_FACTOR, "=": 1 / ZOOM_FACTOR, "-": ZOOM_FACTOR }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(move || factor || event.key === "0")) return;
    event.preventDefault();
    let left = u.cursor.left >= 0 ? u.cursor.left : width / 2;
    if (move) left += (move * width) / KEY_STEPS;
    if (left < 0 || left >= width) {
      const shift = (move * (this.window[1] - this.window[0])) / 4;
      this.show(this.window[0] + shift, this.window[1] + shift);
      left = Math.min(Math.max(left, 0), width - 1);
    }
    if (factor) this.zoomBy(factor, u.posToVal(left, "x"));
    if (event.key === "0") this.reset();
    for (const each of this.plots) each.setCursor({ left, top: 1 });
  }

  zoomToSelection(u) {
    const { left, width } = u.select;
    if (width < 3) return;
    const times = [left, left + width].map((position) => u.posToVal(position, "x"));
    for (const each of this.plots) each.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.show(...times);
  }

  zoomBy(factor, around = (this.window[0] + this.window[1]) / 2) {
    this.show(...this.window.map((edge) => around + (edge - around) * factor));
  }

  reset() {
    this.show(0, this.data.length);
  }

  // Keeps the window within the job's time, and no shorter than 5 ms.
  show(from, to) {
    const length = Math.min(Math.max(to - from, 0.005), this.data.length);
    const min = Math.min(Math.max(from, 0), this.data.length - length);
    this.window = [min, min + length];
    for (const u of this.plots) u.setScale("x", { min, max: min + length });
  }
}

const timelines = [...document.querySelectorAll(".timeline")].map((each) => new Timeline(each));
