// The answer at a glance.
import { h, icon } from "../lib/dom.js";
import { bytes, count, decibels, milliseconds, percent, plural, ratio } from "../lib/format.js";
import { tile } from "../lib/widgets.js";

export const VERDICTS = {
  ok: { tone: "good", label: "OK", headline: "OK: close to the source model" },
  goal_missed: {
    tone: "warn",
    label: "Goal missed",
    headline: "Goal missed: this is the closest file",
  },
  degraded: { tone: "bad", label: "Degraded", headline: "Degraded: too far from the source model" },
};

// By source: a word for the samples, and what follows "samples" in a sentence.
const SAMPLES = {
  eval_data: ["evaluation", "of the evaluation data"],
  held_out: ["held-out", "kept out of the fit"],
  calibration: ["calibration", "of the calibration data, so new data may fare worse"],
  synthetic: ["synthetic", "of synthetic input; add evaluation data for figures to rely on"],
};

export const describeSamples = (checked) =>
  checked ? plural(checked.samples, `${SAMPLES[checked.source][0]} sample`) : "–";

/** The verdicts of a job or a report, gravest first: a file that misses its goal may be degraded. */
export function verdictsOf({ verdict, degraded, findings = [] }) {
  const isDegraded = degraded || findings.some((finding) => finding.code === "degraded");
  return [...new Set([isDegraded ? "degraded" : verdict, verdict])].map((key) => VERDICTS[key]);
}

export function verdictCard(report, download) {
  const { size, latency, target, checked_on: checked } = report;
  const [{ tone, headline }, alsoMissed] = verdictsOf(report);
  const measured = `Measured on the written file, with ${plural(checked.samples, "sample")}`;
  const smaller = ratio(size.source_bytes, size.bytes, "smaller", "larger");
  const faster = ratio(latency.float_ms, latency.quantized_ms, "faster", "slower");
  return h(
    "section.card.verdict",
    { "aria-label": "Verdict" },
    h(
      `div.banner.${tone}`,
      icon(tone),
      h(
        "div.words",
        h("h2", headline, alsoMissed && ", and the goal is missed"),
        h("p", `${measured} ${SAMPLES[checked.source][1]}.`),
      ),
      download,
    ),
    h(
      "dl.tiles",
      tile("Size", bytes(size.bytes), `${smaller}, from ${bytes(size.source_bytes)}`),
      sqnrTile(report),
      tile("Agreement", percent(report.agreement), agreementNote(report)),
      tile(
        "Latency",
        milliseconds(latency.quantized_ms),
        `${faster}, from ${milliseconds(latency.float_ms)}`,
      ),
      tile("Target", target.target, targetNote(target)),
    ),
  );
}

function sqnrTile({ outputs, sqnr_db: mean }) {
  if (outputs.length < 2) return tile("SQNR", decibels(mean), "output signal to noise");
  const worst = outputs.reduce((a, b) => (b.sqnr_db < a.sqnr_db ? b : a));
  const note = [h("bdi", worst.name), `; the mean of ${outputs.length} is ${decibels(mean)}`];
  return tile("Worst SQNR", decibels(worst.sqnr_db), note);
}

function agreementNote({ agreement, outputs }) {
  const scored = outputs.find((output) => output.accuracy != null);
  if (scored) return `accuracy ${percent(scored.accuracy)}, from ${percent(scored.float_accuracy)}`;
  return agreement == null ? "no output is a class score" : "same top class as the source";
}

function targetNote(fit) {
  if (!fit.accepted) return `refuses ${plural(fit.refusals.length, "op")}`;
  if (fit.cpu_ops.length) return `${count(fit.cpu_ops.length)} left on the CPU`;
  if (fit.arena_bytes != null) return `takes it; arena of ${bytes(fit.arena_bytes)}`;
  return "takes every op";
}
