// Predicted speed against published score. The catalog's table holds the same figures.

import { h, svg } from "./dom.js";
import { rate } from "./format.js";
import { empty } from "./parts.js";

const HEIGHT = 270;
const MARGIN = { left: 34, right: 14, top: 14, bottom: 42 };
const LETTER_WIDTH = 6.6;

export function plot({ models, recommended, benchmark }, width) {
  const scored = models.filter((model) => model.fits && model.score !== null);
  const shown = scored.filter((model) => model.decode_tok_s);
  if (!shown.length) {
    const why = scored.length ? "No speeds are known yet." : "No model with a comparable score fits.";
    return empty("Nothing to compare", h("p", { class: "muted" }, why));
  }

  const speeds = speedTicks(shown.map((model) => model.decode_tok_s));
  const scores = scoreTicks(Math.max(...shown.map((model) => model.score)));
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (speed) => MARGIN.left + ((right - MARGIN.left) * Math.log(speed / speeds[0])) / Math.log(speeds.at(-1) / speeds[0]);
  const y = (score) => bottom - ((bottom - MARGIN.top) * score) / scores.at(-1);
  const points = shown.map((model) => ({ ...model, x: x(model.decode_tok_s), y: y(model.score), best: model.model === recommended }));
  // A model's variants share its score, so they lie on one line, and share a label.
  const families = [...Map.groupBy(points, (point) => point.model.split(":")[0]).values()];
  const spaced = Math.ceil((speeds.length * 40) / width);

  return [
    h("p", { class: "muted small" }, `${benchmark}. Higher and further right is better.`),
    svg("svg", { class: "plot", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "Score against predicted speed, for the models that fit" },
      scores.map((score) => [
        svg("path", { class: "grid", d: `M${MARGIN.left} ${y(score)}H${right}` }),
        svg("text", { x: MARGIN.left - 10, y: y(score) + 4, "text-anchor": "end" }, String(score)),
      ]),
      speeds.map((speed, index) => index % spaced === 0 && svg("text", { x: x(speed), y: bottom + 18, "text-anchor": "middle" }, String(speed))),
      svg("text", { x: (MARGIN.left + right) / 2, y: HEIGHT - 4, "text-anchor": "middle" }, "Predicted tokens a second"),
      families.map((family) => svg("path", { class: "family", d: `M${family.map((point) => [point.x, point.y]).join("L")}` })),
      points.toSorted((a, b) => a.best - b.best).map((point) =>
        svg("circle", { class: point.best ? "best" : "", cx: point.x, cy: point.y, r: point.best ? 7 : 5 },
          svg("title", {}, `${point.model}: ${rate(point.decode_tok_s)} tok/s, score ${point.score}`))),
      labels(families, points, right),
    ),
  ];
}

/** 1, 2, 5, 10 and so on, from below the least value to above the greatest. */
function speedTicks(values) {
  const steps = Array.from({ length: 30 }, (_, n) => Number(`${[1, 2, 5][n % 3]}e${Math.floor(n / 3) - 4}`));
  const first = Math.max(0, steps.findLastIndex((step) => step < Math.min(...values)));
  return steps.slice(first, steps.findIndex((step) => step > Math.max(...values)) + 1 || undefined);
}

function scoreTicks(top) {
  const step = [1, 2, 5].map((n) => n * 10 ** Math.floor(Math.log10(top / 5 || 1))).concat(top).find((n) => top / n <= 6) || 1;
  return Array.from({ length: Math.floor(top / step) + 2 }, (_, n) => Number((n * step).toPrecision(6)));
}

/** Each takes the first free place around its points, best first. One with none is left out. */
function labels(families, points, right) {
  const taken = [];
  // Kept well clear, or a label between two points could be read as either one's.
  const around = ({ x, y }) => ({ left: x - 22, right: x + 22, top: y - 6, bottom: y + 6 });
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isBest = (family) => family.some((point) => point.best);
  return families.toSorted((a, b) => isBest(b) - isBest(a) || a[0].y - b[0].y).map((family) => {
    const [{ name, y }] = family;
    const xs = family.map((point) => point.x);
    const [low, high, width] = [Math.min(...xs), Math.max(...xs), name.length * LETTER_WIDTH];
    const obstacles = [...taken, ...points.filter((point) => !family.includes(point)).map(around)];
    const middle = (low + high - width) / 2;
    const box = [[high + 11, y], [low - 11 - width, y], [middle, y - 15], [middle, y + 15], [high + 7, y - 15], [low - 7 - width, y - 15]]
      .map(([left, y]) => ({ left, right: left + width, top: y - 7, bottom: y + 7 }))
      .find((box) => box.left >= MARGIN.left && box.right <= right + MARGIN.right && box.top >= 0 && box.bottom <= HEIGHT - MARGIN.bottom + 7 && !obstacles.some((other) => overlap(box, other)));
    if (!box) return null;
    taken.push(box);
    const [x, anchor] = box.left > high ? [box.left, "start"] : box.right < low ? [box.right, "end"] : [box.left + width / 2, "middle"];
    return svg("text", { class: isBest(family) ? "name best" : "name", x, y: box.bottom - 3, "text-anchor": anchor }, name);
  });
}
