import { html, set, svg } from "./dom.js";
import { short } from "./format.js";

const MARGIN = { left: 40, right: 18, top: 22, bottom: 36 };

/**
 * A line chart that fills its figure's width.
 *
 * A series is {name, tone, points: [[x, y]], style}, where the style is "dashed" or "dots". A y of
 * null leaves a gap in the line. A limit is {y, label} for a level, and a mark is {x, y, label} for
 * one point.
 */
export class Chart {
  #title = html("h2");
  #legend = html("p", { class: "legend" });
  #plot = svg("svg", { class: "chart", role: "img" });
  #data = null;

  constructor(figure) {
    figure.append(html("figcaption", {}, this.#title, this.#legend), this.#plot);
    new ResizeObserver(() => this.#draw()).observe(figure);
  }

  /** `unit` is the y axis's, as [its size, its name]. Points above `ceiling` are drawn at the top. */
  show({ title, series, ...rest }) {
    const named = series.filter((line) => line.name);
    this.#title.textContent = title;
    this.#legend.replaceChildren(...named.map((line) => html("span", { class: line.tone }, line.name)));
    set(this.#plot, { "aria-label": [title, ...named.map((line) => line.name), rest.mark?.label ?? ""].join(". ") });
    this.#data = { series, ...rest };
    this.#draw();
  }

  #draw() {
    const { width, height } = this.#plot.getBoundingClientRect();
    if (!this.#data || !width) return;
    const { series, xLabel, xRange, unit: [size, unitName], limit, mark, ceiling = Infinity, leastStep = 0 } = this.#data;
    const values = series.flatMap((line) => line.points.map(([, y]) => y));
    const highest = Math.min(ceiling, Math.max(limit?.y ?? 0, ...values));
    const yStep = roundStep(Math.max(leastStep, (highest / size || 3) / 4));
    const top = yStep * Math.ceil((highest / size || 3) / yStep);
    const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const across = (x) => left + ((x - xRange[0]) / (xRange[1] - xRange[0])) * (right - left);
    const up = (y) => floor - Math.min(1, y / size / top) * (floor - MARGIN.top);
    const text = (x, y, anchor, words, kind = "") => svg("text", { x, y, "text-anchor": anchor, class: kind }, words);
    const level = (y, kind) => svg("line", { x1: left, x2: right, y1: up(y), y2: up(y), class: kind });

    const parts = [text(0, 10, "start", unitName), text((left + right) / 2, height - 3, "middle", xLabel)];
    for (const y of ticks(0, top, yStep)) {
      parts.push(level(y * size, "grid"), text(left - 7, up(y * size) + 4, "end", short(y)));
    }
    for (const x of ticks(...xRange, roundStep((xRange[1] - xRange[0]) / (width / 70)))) {
      parts.push(text(across(x), floor + 16, "middle", short(x)));
    }
    for (const { points, tone, style = "" } of series) {
      const d = points.map(([x, y], index) => {
        if (y === null) return "";
        const place = `${across(x).toFixed(1)} ${up(y).toFixed(1)}`;
        return style === "dots" || (points[index - 1]?.[1] ?? null) === null ? `M${place}h0` : `L${place}`;
      });
      parts.push(svg("path", { d: d.join(""), class: `${tone} ${style}` }));
    }
    if (limit) parts.push(level(limit.y, "limit"), text(right, up(limit.y) - 6, "end", limit.label, "note"));
    if (mark) {
      const [x, y] = [across(mark.x), up(mark.y)];
      const onRight = x > (left + right) / 2;
      parts.push(
        svg("line", { x1: x, x2: x, y1: MARGIN.top - 8, y2: y, class: "limit" }),
        text(x + (onRight ? -6 : 6), MARGIN.top - 6, onRight ? "end" : "start", mark.label, "note"),
      );
    }
    this.#plot.replaceChildren(...parts);
  }
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

function* ticks(low, high, step) {
  for (let index = Math.ceil(low / step); index * step <= high + step / 1000; index++) yield index * step + 0;
}
