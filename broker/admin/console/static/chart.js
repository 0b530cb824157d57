// Line charts of the samples in samples.js. They start from zero and stretch to fit their box.

import { h, svg } from "./dom.js";
import { count, rate, since } from "./format.js";

const SIDE = 100;
const HEADROOM = 1.1;

export const DEPTH = ["ready"];
export const RATES = ["enqueued", "acked"];

function peak(samples, fields) {
  return Math.max(0, ...samples.flatMap((sample) => fields.map((field) => sample[field])));
}

export function sparkline(samples, fields) {
  const top = peak(samples, fields) * HEADROOM;
  const drawn = samples.length === 1 ? [{ ...samples[0], time: samples[0].time - 1 }, samples[0]] : samples;
  const x = ({ time }) => (SIDE * (time - drawn[0].time)) / (drawn.at(-1).time - drawn[0].time || 1);
  const y = (value) => SIDE - (SIDE * value) / (top || 1);
  const lines = fields.map((field) => {
    const points = drawn.map((sample) => `${x(sample).toFixed(1)},${y(sample[field]).toFixed(1)}`).join(" ");
    return svg(
      "g",
      { class: top ? field : "idle" },
      svg("polygon", { points: `0,${SIDE} ${points} ${SIDE},${SIDE}` }),
      svg("polyline", { points }),
    );
  });
  const box = { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" };
  return svg("svg", { class: "chart", "aria-hidden": "true", ...box }, lines);
}

function figure(samples, fields, readings, format) {
  const extent = samples.length > 1 ? `last ${since(samples[0].time)}` : "collecting…";
  return h(
    "figure",
    { class: "card" },
    h("figcaption", {}, readings, h("small", {}, `peak ${format(peak(samples, fields))}`, h("br"), extent)),
    sparkline(samples, fields),
  );
}

function reading(field, label, value) {
  return h("div", { class: "reading" }, h("span", { class: `key ${field}` }, label), h("strong", {}, value));
}

/** A card for the depth and one for the rates, each headed by its latest values. */
export function chartCards(samples) {
  const { ready, enqueued, acked } = samples.at(-1);
  const rates = [reading("enqueued", "In / s", rate(enqueued)), reading("acked", "Acked / s", rate(acked))];
  return [
    figure(samples, DEPTH, reading("ready", "Ready", count(ready)), count),
    figure(samples, RATES, rates, rate),
  ];
}
