// Each output as its user would judge it: what it was taken for, its own measure, and what it lost.
import { h } from "../lib/dom.js";
import { percent, points, real } from "../lib/format.js";
import { badge, card, name, pagedTable } from "../lib/widgets.js";

/** What an output can be, as a recipe's `judge` names it. */
export const KINDS = {
  classes: "Classes",
  tokens: "Next tokens",
  scores: "Scores with a threshold",
  detections: "Detections",
  mask: "Mask or heat map",
  embedding: "Embedding",
  values: "Plain values",
  state: "State that is fed back",
  ignore: "Ignored",
};
const DETAILS = { kl: "KL", float_perplexity: "the source's perplexity" };

export const measured = ({ measure, value }) => `${measure} ${percent(value)}`;

/** The judgements of all outputs, worst first. Reports from before they were made have none. */
export const judgementsOf = ({ outputs }) =>
  outputs
    .flatMap((output) => (output.judgements ?? []).map((judgement) => ({ ...judgement, output })))
    .sort((a, b) => a.holds - b.holds || b.loss - a.loss);

const twoLines = (first, second) => [first, second && h("span.hint.name", second)];

export function outputsCard(report) {
  const rows = judgementsOf(report);
  const several = new Set(report.outputs.map((output) => output.signature)).size > 1;
  const which = ({ output, part }) =>
    [several && output.signature, part].filter(Boolean).join(", ");
  const details = (row) =>
    Object.entries(row.details ?? {})
      .map(([key, value]) => `${DETAILS[key] ?? key.replaceAll("_", " ")} ${real(value)}`)
      .join(", ");
  const interval = (row) => `${points(row.loss_low)} to ${points(row.loss_high)}`;
  const columns = [
    ["Output", (row) => twoLines(name(row.output.name), which(row)), "roomy"],
    ["Judged as", (row) => twoLines(KINDS[row.kind], row.assumed), "roomy"],
    ["Measure", (row) => twoLines(measured(row), details(row)), "roomy"],
    ["Points lost", (row) => twoLines(points(row.loss), interval(row)), "number loss"],
    ["Result", (row) => (row.holds ? badge("good", "Holds") : badge("bad", "Degraded")), "number"],
  ];
  const hint = [
    "Points are an estimate of the task lost, out of 100, with its 90% interval. ",
    "Where the kind is uncertain, each likely one is judged; the recipe's ",
    h("code", "judge"),
    " settles it.",
  ];
  return (
    rows.length > 0 &&
    card("What each output keeps", hint, h("div.outputs", pagedTable("Outputs", columns, rows, 6)))
  );
}
