// The answer at a glance.
import { h, icon } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { tiles } from "./tiles.js";

export const VERDICTS = {
  ok: { tone: "good", label: "OK", headline: "OK: close to the source model" },
  goal_missed: {
    tone: "warn",
    label: "Goal missed",
    headline: "Goal missed: this is the closest file",
  },
  degraded: { tone: "bad", label: "Degraded", headline: "Degraded: too far from the source model" },
};

// By source, from the one that shows most about new data: a word for the samples, and what follows
// "samples" in a sentence.
export const SAMPLES = {
  eval_data: ["evaluation", "of the evaluation data"],
  held_out: ["held-out", "kept out of the fit"],
  calibration: ["calibration", "of the calibration data, so new data may fare worse"],
  self_written: ["self-written", "of text that the source model wrote itself"],
  synthetic: ["synthetic", "of synthetic input; add evaluation data for figures to rely on"],
};

export function describeSamples(checked) {
  if (!checked) return "–";
  const { source, samples, calibration_samples: fitted } = checked;
  const [word] = SAMPLES[source];
  return fitted
    ? `${count(samples)} ${word}, ${count(fitted)} fitted`
    : plural(samples, `${word} sample`);
}

/** The verdicts of a job or a report, gravest first: a file that misses its goal may be degraded. */
export function verdictsOf({ verdict, degraded, findings = [] }) {
  const isDegraded = degraded || findings.some((finding) => finding.code === "degraded");
  return [...new Set([isDegraded ? "degraded" : verdict, verdict])].map((key) => VERDICTS[key]);
}

export function verdictCard(report, download) {
  const { source, samples, calibration_samples: fitted } = report.checked_on;
  const [{ tone, headline }, alsoMissed] = verdictsOf(report);
  const measured = [
    `Measured on the written file, with ${plural(samples, "sample")} ${SAMPLES[source][1]}`,
    fitted > 0 && `, and ${count(fitted)} that it was calibrated on`,
    ".",
    report.written && ` It was written as ${report.written}.`,
  ];
  const words = h(
    "div.words",
    h("h2", headline, alsoMissed && ", and the goal is missed"),
    h("p", measured),
  );
  return h(
    "section.card.verdict",
    { "aria-label": "Verdict" },
    h(`div.banner.${tone}`, icon(tone), words, download),
    h("dl.tiles", tiles(report)),
  );
}
