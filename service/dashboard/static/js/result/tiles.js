// The few figures that stand under the verdict. Of several outputs, each shows the worst.
import { h } from "../lib/dom.js";
import {
  bytes,
  count,
  decibels,
  milliseconds,
  percent,
  plural,
  points,
  ratio,
  real,
} from "../lib/format.js";
import { tile } from "../lib/widgets.js";
import { judgementsOf, measured } from "./outputs.js";

// A detector that keeps its task can have less, as the logits that nobody reads are clipped.
const ALARMING_DB = 10;

export function tiles(report) {
  const { bytes: size, source_bytes: before } = report.size;
  const judgements = judgementsOf(report);
  return [
    tile("Size", bytes(size), `${ratio(before, size, "smaller", "larger")}, from ${bytes(before)}`),
    report.loss != null && lossTile(report, judgements),
    taskTile(report, judgements),
    sqnrTile(report),
    latencyTile(report.latency),
    tile("Target", report.target.target, targetNote(report)),
  ];
}

function lossTile({ loss, outputs }, [worst]) {
  const where = worst && outputs.length > 1 && [h("bdi", worst.output.name), ": "];
  const note = worst ? [where, measured(worst)] : "out of 100";
  return tile("Task lost, estimated", [points(loss), h("small", " points")], note);
}

/** The figure nearest to what the user would measure. */
function taskTile({ metric, outputs, agreement }, judgements) {
  if (metric) return tile("Your metric", real(metric.quantized), `from ${real(metric.source)}`);
  const agrees = agreement != null && `agreement ${percent(agreement)}`;
  const note = (before, ...more) => [`from ${before}`, ...more, agrees].filter(Boolean).join("; ");
  const text = judgements.find(({ details }) => details?.perplexity != null)?.details;
  if (text)
    return tile(
      "Perplexity",
      real(text.perplexity),
      note(real(text.float_perplexity), `KL ${real(text.kl)}`),
    );
  const drop = (output) => output.float_accuracy - output.accuracy;
  const [scored] = outputs.filter((o) => o.accuracy != null).sort((a, b) => drop(b) - drop(a));
  if (scored)
    return tile("Accuracy", percent(scored.accuracy), note(percent(scored.float_accuracy)));
  return agrees && tile("Agreement", percent(agreement), "same decisions as the source");
}

function sqnrTile({ outputs, sqnr_db: mean, loss, degraded }) {
  const judged = outputs.filter((output) => output.kind !== "ignore");
  const several = outputs.length > 1 && judged.length > 0;
  const worst = several && judged.reduce((a, b) => (b.sqnr_db < a.sqnr_db ? b : a));
  const sqnr = several ? worst.sqnr_db : mean;
  const note = [
    several ? [h("bdi", worst.name), `; the mean is ${decibels(mean)}`] : "output signal to noise",
    loss != null && !degraded && sqnr < ALARMING_DB && "; the verdict goes by the task",
  ];
  return tile(several ? "Worst SQNR" : "SQNR", decibels(sqnr), note);
}

/** A language model spends its time in `decode`, once for each token. */
function latencyTile(latency) {
  const several = latency.signatures?.length > 1;
  const decode = several && latency.signatures.find(({ signature }) => signature === "decode");
  const { float_ms: before, quantized_ms: now } = decode || latency;
  const label = decode ? "Decode, per token" : "Latency";
  const of = several && !decode && [h("bdi", latency.signatures[0].signature), ": "];
  const note = [of, `${ratio(before, now, "faster", "slower")}, from ${milliseconds(before)}`];
  return tile(label, milliseconds(now), note);
}

function targetNote({ target: fit, min_runtime: oldest }) {
  if (!fit.accepted) return `refuses ${plural(fit.refusals.length, "op")}`;
  if (fit.cpu_ops.length) return `${count(fit.cpu_ops.length)} left on the CPU`;
  if (fit.arena_bytes != null) return `takes it; arena of ${bytes(fit.arena_bytes)}`;
  return oldest ? `runs on ${oldest} and later` : "takes every op";
}
