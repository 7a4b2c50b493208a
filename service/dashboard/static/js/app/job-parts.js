// What the list of jobs and a job's own page both show and do.
import { h } from "../lib/dom.js";
import { badge } from "../lib/widgets.js";
import { VERDICTS } from "../result/verdict.js";
import { call } from "./api.js";
import { confirmDeletion } from "./states.js";

export const STATUSES = {
  queued: { tone: "plain", label: "Queued" },
  running: { tone: "info", label: "Running" },
  succeeded: { tone: "good", label: "Succeeded" },
  failed: { tone: "bad", label: "Failed" },
  cancelled: { tone: "plain", label: "Cancelled" },
};

export function statusBadge(job) {
  const { tone, label } = VERDICTS[job.verdict] ?? STATUSES[job.status];
  return badge(tone, label);
}

export async function submitJob(request) {
  const job = await call("POST", "jobs", { body: request });
  location.hash = `#/jobs/${job.id}`;
}

export const cancelJob = (job) => call("POST", `jobs/${job.id}/cancel`);

/** Resolves to whether the job was deleted. */
export async function deleteJob(job) {
  const loss = [
    "This job on ",
    h("bdi", job.model_name),
    " goes for good, with its file and report.",
  ];
  const agreed = await confirmDeletion("Delete the job?", loss);
  if (agreed) await call("DELETE", `jobs/${job.id}`);
  return agreed;
}
