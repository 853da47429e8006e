// The last minute of this router's traffic.

import { between, parse } from "./metrics.js";
import { copyOf, duration, number, percent, write } from "./text.js";

const SHOWN_SECONDS = 60;
const WINDOW_SECONDS = 10; // each point averages over this long

// `lines` gives each figure's name in the legend. The first is also shown as a number.
const PLOTS = [
  { title: "Output", unit: "tokens/s", format: number, lines: { outputRate: "" } },
  { title: "First token", unit: "", format: duration, lines: { median: "median", slow: "95th" } },
  { title: "Prompts", unit: "tokens/s", format: number, lines: { promptRate: "all", computedRate: "computed" } },
  { title: "Cache hit rate", unit: "of prompt tokens", format: percent, lines: { hitRate: "" }, top: 1 },
];
const LINES = ["first", "second"];

const cards = PLOTS.map(makeCard);
let readings = [];
let points = [];

document.querySelector("#plots").append(...cards);
draw(0);

/** `text` is null if the metrics could not be read. That leaves a gap in the lines, and no current figures. */
export function plotMetrics(text) {
  const now = Date.now() / 1000;
  const reading = text === null ? null : parse(text, now);
  const hasRestarted = ["prompt", "cached", "output"].some((kind) => reading?.[kind] < readings.at(-1)?.[kind]);
  readings = readings.filter(({ seconds }) => reading && !hasRestarted && seconds >= now - WINDOW_SECONDS);
  if (reading) readings.push(reading);
  points = points.filter(({ seconds }) => seconds >= now - SHOWN_SECONDS);
  points.push({ seconds: now, ...(reading && between(readings[0], reading)) });
  draw(now);
}

function makeCard({ title, unit, lines }) {
  const card = copyOf("#plot");
  write(card, { h2: title, ".unit": unit, ".span": `${SHOWN_SECONDS} s ago` });
  const keys = Object.values(lines).map((textContent, index) =>
    Object.assign(document.createElement("span"), { textContent, className: `key ${LINES[index]}` }),
  );
  card.querySelector(".legend").append(...keys);
  return card;
}

function draw(now) {
  PLOTS.forEach((plot, index) => {
    const card = cards[index];
    const figures = Object.keys(plot.lines);
    const top = plot.top ?? roundUp(Math.max(...figures.flatMap((figure) => points.map((point) => point[figure] || 0))));
    const latest = points.at(-1)?.[figures[0]];
    write(card, { strong: Number.isFinite(latest) ? plot.format(latest) : "–", ".top": plot.format(top) });
    figures.forEach((figure, line) => {
      const runs = runsOf(figure, now, top);
      // "h0" makes a dot of a run with one point.
      card.querySelector(`path.${LINES[line]}`).setAttribute("d", runs.map((run) => `M${run.join("L")}h0`).join(""));
      if (line > 0) return;
      card.querySelector(".area").setAttribute("d", runs.map((run) => `M${run.join("L")}V100H${run[0][0]}Z`).join(""));
    });
  });
}

/** The unbroken stretches of a figure, as [x, y] from 0 to 100. */
function runsOf(figure, now, top) {
  const runs = [[]];
  for (const { seconds, [figure]: value } of points) {
    if (Number.isFinite(value)) runs.at(-1).push([100 * (1 - (now - seconds) / SHOWN_SECONDS), 100 * (1 - value / top)]);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

function roundUp(value) {
  if (!(value > 0)) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 5, 10].find((step) => step * power >= value);
}
