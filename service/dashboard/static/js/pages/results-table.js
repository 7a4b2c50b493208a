// Results side by side: their figures, what those were measured on, and what differs in the jobs.
import { chips, differences } from "../app/differences.js";
import { QUALITY_COLUMNS, downloadButton, statusBadges, worstSqnr } from "../app/job-parts.js";
import { h, icon, refill } from "../lib/dom.js";
import { bytes, milliseconds } from "../lib/format.js";
import { card, name, notice, pagedTable, table } from "../lib/widgets.js";
import { SAMPLES } from "../result/verdict.js";

const PAGE_SIZE = 20;
const EVIDENCE = [...Object.keys(SAMPLES), undefined];
const evidence = (job) => EVIDENCE.indexOf(job.checked_on?.source);

/** Jobs with the same basis were measured on the same samples. */
const basis = ({ checked_on: checked, dataset_id, eval_dataset_id }) =>
  [
    checked?.source,
    checked?.samples,
    checked?.calibration_samples,
    eval_dataset_id ?? dataset_id,
  ].join();

// By heading: the figure, whether it is one of quality, and the sign that puts the best first.
const ORDERS = {
  Job: { figure: (job) => job.number, best: -1 },
  Size: { figure: (job) => job.bytes, best: 1 },
  "Points lost": { figure: (job) => job.loss, best: 1, isQuality: true },
  "Worst SQNR": { figure: worstSqnr, best: -1, isQuality: true },
  Agreement: { figure: (job) => job.agreement, best: -1, isQuality: true },
  Latency: { figure: (job) => job.latency_ms, best: 1 },
};

/** Whichever way it runs, a figure from weaker samples ranks below one from stronger ones. */
function sorted(jobs, { by, sign }) {
  const { figure, isQuality } = ORDERS[by];
  return jobs.toSorted(
    (a, b) =>
      (figure(a) == null) - (figure(b) == null) ||
      (isQuality && evidence(a) - evidence(b)) ||
      sign * (figure(a) - figure(b)),
  );
}

function columnsFor(jobs) {
  const own = differences(jobs);
  const title = (job) => [
    h("a.strong", { href: `#/jobs/${job.id}`, "data-key": job.id }, job.tag),
    job.name && h("span.hint", name(job.name)),
  ];
  return [
    ["Job", title, jobs.some((job) => job.name) && "named"],
    ["Verdict", statusBadges],
    ["Size", (job) => bytes(job.bytes), "number"],
    ...Object.values(QUALITY_COLUMNS),
    ["Latency", (job) => milliseconds(job.latency_ms), "number minor"],
    [...own.values()].flat().length && [
      "What differs",
      (job) => chips(own.get(job)),
      "differences",
    ],
    [h("span.unseen", "Actions"), (job) => job.verdict && downloadButton(job), "number"],
  ].filter(Boolean);
}

function caveat(jobs) {
  const bases = new Set(jobs.filter((job) => job.verdict).map(basis));
  const remedy = "To compare their quality, run each with the same evaluation data.";
  return (
    bases.size > 1 &&
    notice("warn", "These were measured on different samples.", h("p.hint", remedy))
  );
}

/** Each job has a `number` and a `tag`. `order` is `{ by, sign }`, and changes as the user sorts. */
export function resultsCard(jobs, order) {
  const [columns, body] = [columnsFor(jobs), h("div")];
  function sortable([heading, cell, kind]) {
    if (!Object.hasOwn(ORDERS, heading)) return [heading, cell, kind];
    const [isActive, rises] = [order.by === heading, order.sign > 0];
    function onclick() {
      Object.assign(order, { by: heading, sign: isActive ? -order.sign : ORDERS[heading].best });
      draw();
    }
    const arrow = isActive && icon(rises ? "less" : "more");
    const button = h("button.sort", { onclick, "data-key": heading }, heading, arrow);
    return [button, cell, kind, isActive && (rises ? "ascending" : "descending")];
  }
  const draw = () =>
    refill(body, pagedTable("Results", columns.map(sortable), sorted(jobs, order), PAGE_SIZE));
  draw();
  const hint =
    "Only the settings that differ are shown. One that is not listed was at its default.";
  return card("Results", hint, caveat(jobs), body);
}

export function rerunCard(earlier, job) {
  const jobs = [
    { ...earlier, tag: "Before" },
    { ...job, tag: "This job" },
  ];
  const isSame = earlier.sha256 === job.sha256;
  return card(
    "Since the job that it was run again from",
    isSame && "The file is the same, byte for byte.",
    caveat(jobs),
    table("Before and after", columnsFor(jobs), jobs),
  );
}
