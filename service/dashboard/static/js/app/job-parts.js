// What the pages that list jobs and a job's own page all show and do.
import { h } from "../lib/dom.js";
import { decibels, moment, percent, points } from "../lib/format.js";
import { badge } from "../lib/widgets.js";
import { describeSamples, verdictsOf } from "../result/verdict.js";
import { call, url } from "./api.js";
import { askFor, confirmDeletion } from "./dialogs.js";
import { describeRecipe } from "./recipes.js";
import { iconButton } from "./states.js";
import { visitSignal } from "./visit.js";

export const STATUSES = {
  queued: { tone: "plain", label: "Queued" },
  running: { tone: "info", label: "Running" },
  succeeded: { tone: "good", label: "Succeeded" },
  failed: { tone: "bad", label: "Failed" },
  cancelled: { tone: "plain", label: "Cancelled" },
};

export const MAX_NAME = 200;
export const jobTitle = (job) => job.name || job.model_name;
export const worstSqnr = (job) => job.worst_sqnr_db ?? job.sqnr_db;

export const statusBadges = (job) =>
  h(
    "span.badges",
    (job.verdict ? verdictsOf(job) : [STATUSES[job.status]]).map((s) => badge(s.tone, s.label)),
  );

/** A figure from synthetic input says little, so it is greyed. */
const figure = (job, text) =>
  job.checked_on?.source === "synthetic" ? h("span.hint", text) : text;

/** Columns for `table`. A figure of quality never stands without what it was measured on. */
export const QUALITY_COLUMNS = {
  loss: ["Points lost", (job) => figure(job, points(job.loss)), "number loss"],
  sqnr: ["Worst SQNR", (job) => figure(job, decibels(worstSqnr(job))), "number minor"],
  agreement: ["Agreement", (job) => figure(job, percent(job.agreement)), "number minor"],
  samples: ["Measured on", (job) => h("span.hint", describeSamples(job.checked_on)), "samples"],
};

export const downloadButton = (job) =>
  iconButton("download", "Download", {
    href: url(`jobs/${job.id}/model`),
    download: "",
    "data-key": `${job.id} download`,
  });

/** The fields of a request that give a new job the files of this one. */
export const filesOf = (job) =>
  Object.fromEntries(
    ["model", "dataset", "eval_dataset"]
      .flatMap((role) => [`${role}_id`, `${role}_name`])
      .map((key) => [key, job[key] ?? undefined]),
  );

/** Opens the new job, unless the user has moved on. `onAccepted` comes first. */
export async function submitJob(request, onAccepted) {
  const signal = visitSignal();
  const job = await call("POST", "jobs", { body: request });
  onAccepted?.();
  if (!signal.aborted) location.hash = `#/jobs/${job.id}`;
}

export const cancelJob = (job) => call("POST", `jobs/${job.id}/cancel`);

/** Resolves to whether the job was renamed. */
export async function renameJob(job) {
  const name = await askFor("Rename the job", "Name", { value: job.name, maxlength: MAX_NAME });
  if (name !== null) await call("PATCH", `jobs/${job.id}`, { body: { name: name || null } });
  return name !== null;
}

/** Resolves to whether the job was deleted. */
export async function deleteJob(job) {
  const loss = [
    h("bdi.strong", jobTitle(job)),
    ` (${describeRecipe(job.recipe)}, ${moment(job.created_at, "medium")})`,
    job.status === "succeeded" ? " goes for good, with its file and report." : " goes for good.",
  ];
  const agreed = await confirmDeletion("Delete the job?", loss);
  if (agreed) await call("DELETE", `jobs/${job.id}`);
  return agreed;
}
