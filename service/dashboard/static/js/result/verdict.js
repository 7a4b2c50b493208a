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

const SAMPLES = {
  eval_data: "of the evaluation data",
  held_out: "kept out of the fit",
  calibration: "of the calibration data, so new data may fare worse",
  synthetic: "of synthetic input; add evaluation data for figures that you can rely on",
};

export function verdictCard(report, download) {
  const { size, latency, target, checked_on: checked } = report;
  const { tone, headline } = VERDICTS[report.verdict];
  const measured = `Measured on the written file, with ${plural(checked.samples, "sample")}`;
  const smaller = ratio(size.source_bytes, size.bytes, "smaller", "larger");
  const faster = ratio(latency.float_ms, latency.quantized_ms, "faster", "slower");
  return h(
    "section.card.verdict",
    { "aria-label": "Verdict" },
    h(
      `div.banner.${tone}`,
      icon(tone),
      h("div.words", h("h2", headline), h("p", `${measured} ${SAMPLES[checked.source]}.`)),
      download,
    ),
    h(
      "dl.tiles",
      tile("Size", bytes(size.bytes), `${smaller}, from ${bytes(size.source_bytes)}`),
      tile("SQNR", decibels(report.sqnr_db), "output signal to noise"),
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
