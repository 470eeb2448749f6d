// Line charts and stacked bars.

import { clock, element, percent } from "./common.js";

const MARGIN = { left: 46, right: 4, top: 10, bottom: 18 };
const SHORTEST_SECONDS = 60;

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// The top of an axis, such that it and its half are round numbers.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

const legendEntry = (color, label, value) => element("span", color, `${label} `, element("b", "", value));

// `series` has a label for each key of a point. Returns the function that draws a list of points.
export function lineChart(card, series, format, leastTop) {
  const [legend, svg] = [element("div", "legend"), shape("svg", { role: "img", "aria-label": card.textContent })];
  const keys = Object.keys(series);
  let [points, pointerX] = [[], null];

  function draw() {
    const { width, height } = svg.getBoundingClientRect();
    if (!width) return;
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const end = points.at(-1)?.time ?? 0;
    const span = Math.max(SHORTEST_SECONDS, end - (points[0]?.time ?? 0));
    const top = roundUp(Math.max(leastTop, ...points.flatMap((point) => keys.map((key) => point[key] ?? 0))));
    const x = (point) => right - ((end - point.time) / span) * (right - MARGIN.left);
    const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);
    const distance = (point) => Math.abs(x(point) - pointerX);
    const pointed = pointerX !== null && points.toSorted((a, b) => distance(a) - distance(b))[0];
    // A point without a value breaks the line. "h0" makes a point that stands alone show as a dot.
    const path = (key) =>
      points.map((point, i) => (point[key] == null ? "" : `${points[i - 1]?.[key] == null ? "M" : "L"}${x(point)},${y(point[key])}h0`));
    svg.replaceChildren(
      ...[0, top / 2, top].flatMap((value) => [
        shape("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
        shape("text", { x: MARGIN.left - 5, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
      ]),
      shape("text", { x: MARGIN.left, y: height - 3 }, `${+(span / 60).toFixed(1)} min ago`),
      shape("text", { x: right, y: height - 3, "text-anchor": "end" }, pointed ? clock(pointed.time) : "now"),
      ...keys.map((key, i) => shape("path", { class: `c${i}`, d: path(key).join("") })).reverse(),
      ...(pointed ? [shape("line", { class: "cursor", x1: x(pointed), x2: x(pointed), y1: MARGIN.top, y2: bottom })] : []),
    );
    const shown = pointed || points.at(-1);
    legend.replaceChildren(...keys.map((key, i) => legendEntry(`c${i}`, series[key], format(shown?.[key]))));
  }

  card.append(legend, svg);
  svg.onpointermove = svg.onpointerleave = (event) => {
    pointerX = event.type === "pointermove" ? event.clientX - svg.getBoundingClientRect().left : null;
    draw();
  };
  new ResizeObserver(draw).observe(card);
  return (latest) => {
    points = latest;
    draw();
  };
}

// `parts` has a [color, share] for each part.
export function bar(parts) {
  const pieces = parts.map(([color, share]) => {
    const piece = element("i", color);
    piece.style.width = `${share * 100}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

// A bar and its legend, from amounts by label. The last one is the remainder, and has no color.
export function breakdown(amounts) {
  const entries = Object.entries(amounts);
  const total = entries.reduce((sum, [, amount]) => sum + amount, 0);
  const parts = entries.map(([label, amount], i) => [i === entries.length - 1 ? "rest" : `c${i}`, total && amount / total, label]);
  const legend = parts.map(([color, share, label]) => legendEntry(color, label, percent(total ? share : null)));
  return [bar(parts), element("div", "legend", ...legend)];
}
