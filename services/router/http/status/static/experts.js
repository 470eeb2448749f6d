// The heat map of one worker's tokens by layer and expert.

import { count, element, find, request } from "./common.js";

const RECENT_MS = 60_000;
const COLORS = ["#1e1b4b", "#2563eb", "#2dd4bf", "#fde047", "#ef4444"];
const HOTTEST = 4; // Times an even share. The scale is a square root, which puts an even share in its middle.
const MARGIN = { left: 52, bottom: 18 };

const [card, canvas, choice, note] = ["", " canvas", " select", " .note"].map((part) => find(`#experts${part}`));
const palette = COLORS.slice(1).flatMap((color, i) =>
  Array.from({ length: 16 }, (_, step) => `color-mix(in srgb, ${color} ${(step / 16) * 100}%, ${COLORS[i]})`),
);
let totals = []; // The worker's running totals over the last minute, oldest first.
let shown = null;

card.querySelector(".scale i").style.background = `linear-gradient(to right, ${COLORS})`;

export async function updateExperts(workerIds) {
  const chosen = workerIds.includes(choice.value) ? choice.value : workerIds[0];
  if (String([...choice.options].map((option) => option.value)) !== String(workerIds)) {
    choice.replaceChildren(...workerIds.map((id) => Object.assign(element("option", "", id), { value: id })));
    choice.value = chosen;
  }
  choice.hidden = workerIds.length < 2;
  await load();
}

async function load() {
  const worker = choice.value;
  try {
    if (!worker) throw new Error("No worker is serving.");
    const latest = await (await request(`status/experts?${new URLSearchParams({ worker })}`)).json();
    if (!latest.experts) throw new Error("This model has no experts.");
    totals = [...totals.filter((each) => each.worker === worker && each.at > Date.now() - RECENT_MS), { ...latest, worker, at: Date.now() }];
    const recent = latest.tokens.map((tokens, i) => tokens - totals[0].tokens[i]);
    if (!latest.tokens.some(Boolean)) throw new Error("This worker has not decoded yet.");
    shown = recent.some(Boolean)
      ? summarized(latest, recent, `in the last ${Math.round((Date.now() - totals[0].at) / 1000)} s`)
      : summarized(latest, latest.tokens, "since the worker started");
    note.textContent = shown.summary;
  } catch (error) {
    [shown, note.textContent] = [null, error.message];
  }
  draw();
}

function summarized({ layers, experts }, tokens, period) {
  const even = tokens.reduce((sum, each) => sum + each) / tokens.length; // Every layer routes the same number.
  const name = (cell) => `layer ${layers[Math.floor(cell / experts)]}, expert ${cell % experts}`;
  const describe = (cell) => `${name(cell)}: ${count(tokens[cell])} tokens, ${(tokens[cell] / even).toFixed(1)}× an even share`;
  const busiest = tokens.reduce((best, each, cell) => (each > tokens[best] ? cell : best), 0);
  return { layers, experts, tokens, even, describe, summary: `Decode steps ${period}. The busiest is ${describe(busiest)}.` };
}

function cellSize() {
  return [(canvas.clientWidth - MARGIN.left) / shown.experts, (canvas.clientHeight - MARGIN.bottom) / shown.layers.length];
}

function draw() {
  const [width, height, scale] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * scale, height * scale];
  if (!shown) return;
  const { layers, experts, tokens, even } = shown;
  const [pen, [cellWidth, cellHeight]] = [canvas.getContext("2d"), cellSize()];
  const gap = Math.min(cellWidth, cellHeight) > 6 ? 1 : 0;
  tokens.forEach((each, cell) => {
    const [left, top] = [MARGIN.left + (cell % experts) * cellWidth, Math.floor(cell / experts) * cellHeight];
    const [x0, y0, x1, y1] = [left, top, left + cellWidth - gap, top + cellHeight - gap].map((at) => Math.round(at * scale));
    pen.fillStyle = palette[Math.min(palette.length - 1, Math.floor(Math.sqrt(each / even / HOTTEST) * palette.length))];
    pen.fillRect(x0, y0, x1 - x0, y1 - y0);
  });
  pen.scale(scale, scale);
  [pen.fillStyle, pen.font] = [getComputedStyle(note).color, "11px system-ui, sans-serif"];
  pen.fillText(`layer ${layers[0]}`, 0, 10);
  if (layers.length > 1) pen.fillText(`layer ${layers.at(-1)}`, 0, height - MARGIN.bottom - 3);
  pen.fillText("expert 0", MARGIN.left, height - 4);
  pen.textAlign = "right";
  pen.fillText(experts - 1, width, height - 4);
}

choice.onchange = load;
canvas.onpointerleave = () => shown && (note.textContent = shown.summary);
canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
  if (!shown) return;
  const [cellWidth, cellHeight] = cellSize();
  const [expert, row] = [Math.floor((offsetX - MARGIN.left) / cellWidth), Math.floor(offsetY / cellHeight)];
  const isInside = expert >= 0 && expert < shown.experts && row >= 0 && row < shown.layers.length;
  note.textContent = isInside ? shown.describe(row * shown.experts + expert) : shown.summary;
};
new ResizeObserver(draw).observe(canvas);
