// Where the error comes from, and the files that were tried on the way.
import {
  axis,
  chart,
  colour,
  legend,
  sizeAgainstQuality,
  tooltip,
  wholeNumber,
} from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { bytes, decibels, percent, plural, points } from "../lib/format.js";
import { badge, card, pagedTable } from "../lib/widgets.js";

const SERIES = ["accent", "series2", "series3", "series4"];
const TOOLTIP_LENGTH = 60;

export function layersCard(layers, tensorLink) {
  const measured = layers.some((layer) => layer.error_share != null);
  const schemes = [...Map.groupBy(layers, (layer) => layer.scheme)]
    .sort((a, b) => b[1].length - a[1].length)
    .map(([scheme, { length }], rank) => ({ scheme, length, token: SERIES[rank] ?? "faint" }));
  const columns = [
    ["Layer", (layer) => tensorLink(layer.name), "grow"],
    ["Op", (layer) => layer.op, "minor"],
    ["Scheme", describeScheme],
    ["Output", (layer) => [...new Set(layer.output_types)].join(", "), "minor"],
  ];
  if (!measured) {
    const mix = schemes.map(({ scheme, length }) => `${plural(length, "layer")} at ${scheme}`);
    const hint = `${mix.join(", ")}. Their error is measured only on calibration data, from effort balanced up.`;
    return card("Layers", hint, pagedTable("Layers", columns, layers, 6));
  }
  columns.push(
    ["SQNR alone", (layer) => decibels(layer.sqnr_db), "number minor"],
    ["Error", (layer) => share(layer.error_share), "number"],
  );
  const ranked = layers.toSorted((a, b) => (b.error_share ?? -1) - (a.error_share ?? -1));
  return card(
    "Error by layer",
    "An estimate of how much of the outputs' error each layer causes.",
    errorChart(layers, new Map(schemes.map(({ scheme, token }) => [scheme, token]))),
    legend(schemes.map((s) => [s.token, `${s.scheme}: ${plural(s.length, "layer")}`])),
    pagedTable("Layers, worst first", columns, ranked, 6),
  );
}

function describeScheme({ scheme, weight_bits: bits, block_size: block }) {
  const weights = [bits && `${bits}-bit weights`, block && `blocks of ${block}`].filter(Boolean);
  return [scheme, weights.length > 0 && h("span.hint.minor", `, ${weights.join(", ")}`)];
}

function share(fraction) {
  const bar = h("progress", { value: fraction ?? 0, "aria-hidden": "true" });
  return h("span.share", bar, h("span", percent(fraction)));
}

function errorChart(layers, tokens) {
  const describe = (index) => {
    const { name: full, op, scheme, error_share: part } = layers[index];
    const title = full.length > TOOLTIP_LENGTH ? `…${full.slice(-TOOLTIP_LENGTH)}` : full;
    return [title, `${op}, ${scheme}`, `${percent(part)} of the error`];
  };
  return chart("Share of the output error by layer; the table has the same figures", () => {
    const colours = new Map([...tokens].map(([scheme, token]) => [scheme, colour(token)]));
    const dataset = {
      data: layers.map((layer, index) => ({ x: index + 1, y: 100 * layer.error_share })),
      backgroundColor: layers.map((layer) => colours.get(layer.scheme)),
      borderRadius: 3,
      maxBarThickness: 40,
      // Among hundreds of layers, a bar at its share of the width would be too thin to see.
      barThickness: layers.length > 200 ? 3 : undefined,
    };
    const ends = { min: 0.5, max: layers.length + 0.5, offset: false, grid: { display: false } };
    return {
      type: "bar",
      data: { datasets: [dataset] },
      options: {
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: {
          x: axis("Layer, from input to output", wholeNumber, ends),
          y: axis("Share of error", (value) => `${Number(value.toFixed(2))}%`),
        },
        plugins: { tooltip: tooltip(describe) },
      },
    };
  });
}

export function trialsCard({ trials, outputs }) {
  const dots = trials.map((trial) => ({
    ...trial,
    token: trial.chosen ? "accent" : "faint",
    tag: trial.chosen ? "chosen" : null,
  }));
  const quality = outputs.length > 1 ? "Mean SQNR" : "SQNR";
  const hint = [
    "Each point is a file that the search made, and ran on part of the data. ",
    "The figures at the top come from a last run on the samples named there, so they can differ.",
  ];
  const label = (t) => [t.label, " ", t.chosen && badge("info", "Chosen")];
  const columns = [
    ["Trial", label, "wrap"],
    ["Size", (trial) => bytes(trial.bytes), "number"],
    trials[0].loss != null && ["Points lost", (trial) => points(trial.loss), "number"],
    [quality, (trial) => decibels(trial.sqnr_db), "number"],
    ["Agreement", (trial) => percent(trial.agreement), "number minor"],
  ].filter(Boolean);
  return card(
    "What was tried",
    hint,
    h(
      "div.halves",
      sizeAgainstQuality(dots, `${quality} (dB)`),
      pagedTable("Trials", columns, trials, 6),
    ),
  );
}
