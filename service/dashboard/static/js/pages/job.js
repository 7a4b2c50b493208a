// One job: its progress, then its result or why there is none.
import { follow, get, isActive, search, url } from "../app/api.js";
import { cancelJob, deleteJob, filesOf, jobTitle, renameJob, submitJob } from "../app/job-parts.js";
import { describeRecipe, merge } from "../app/recipes.js";
import { attempt, emptyState, iconButton, pageHead } from "../app/states.js";
import { remember } from "../app/visit.js";
import { fill, h, icon } from "../lib/dom.js";
import { duration, moment } from "../lib/format.js";
import { menu } from "../lib/menu.js";
import { describeStage } from "../lib/stages.js";
import { codeBlock, notice } from "../lib/widgets.js";
import { resultView } from "../result/view.js";
import { rerunCard } from "./results-table.js";

const C_ARRAY = [
  ["model.cc", "C array (.cc)"],
  ["model.h", "C header (.h)"],
];
const DATA_ROLES = { dataset: "calibration data", eval_dataset: "evaluation data" };

export async function jobPage(route) {
  const job = await get(`jobs/${route.id}`, route.signal);
  const body = isActive(job) ? progress : job.status === "succeeded" ? result : noResult;
  return [head(job, route), await body(job, route)];
}

function head(job, { reload }) {
  const seconds =
    job.started_at &&
    job.finished_at &&
    (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  const about = [
    job.name && h("bdi", job.model_name),
    describeRecipe(job.recipe),
    job.dataset_name ? ["data from ", h("bdi", job.dataset_name)] : "no calibration data",
    job.eval_dataset_name && ["checked on ", h("bdi", job.eval_dataset_name)],
    moment(job.created_at),
    seconds && `took ${duration(seconds)}`,
  ];
  const remove = attempt(async () => (await deleteJob(job)) && location.replace("#/jobs"));
  return pageHead(
    h("bdi", jobTitle(job)),
    about.filter(Boolean).map((part, index) => [index > 0 && " · ", h("span.part", part)]),
    h("a.button", { href: `#/new?from=${job.id}` }, icon("again"), "Run again with changes"),
    h("a.button", { href: `#/compare/${job.model_id}` }, icon("chart"), "Compare"),
    iconButton("pen", "Rename", {
      onclick: attempt(async () => (await renameJob(job)) && reload()),
    }),
    !isActive(job) && iconButton("trash", "Delete", { onclick: remove }),
  );
}

function progress(job, { signal, reload }) {
  const [stage, done] = [h("h2", { "aria-live": "polite" }), h("p.hint")];
  const bar = h("progress", { "aria-label": "Progress" });
  function update(now) {
    const isQueued = now.status === "queued";
    const doing = isQueued ? "Waiting for a worker" : describeStage(now.progress.stage);
    if (stage.textContent !== doing) fill(stage, doing);
    bar.value = now.progress.fraction;
    fill(done, `${Math.round(100 * bar.value)}% done. The job goes on if you leave this page.`);
  }
  const lost = () => fill(done, "Lost touch with the service. Trying again.");
  update(job);
  follow(job.id, signal, update, lost).then(() => signal.aborted || reload());
  const cancel = h("button", { onclick: attempt(() => cancelJob(job)) }, "Cancel");
  return h("div.card", h("div.empty.working", h("span.spinner"), stage, bar, done, cancel));
}

async function result(job, { query, signal }) {
  const orDeleted = (error) => (error.code === "not_found" ? null : Promise.reject(error));
  const [report, earlier] = await Promise.all([
    get(`jobs/${job.id}/report`, signal, { pictures: true }),
    job.rerun_of && get(`jobs/${encodeURIComponent(job.rerun_of)}`, signal).catch(orDeleted),
  ]);
  function rerun(change) {
    const recipe = merge(job.recipe, change);
    return submitJob({ name: job.name, ...filesOf(job), recipe, rerun_of: job.id }).catch(
      (error) => {
        if (error.code !== "not_found") throw error;
        throw new Error('A file of this job was deleted. "Run again with changes" takes it anew.');
      },
    );
  }
  return resultView(report, {
    download: downloads(job, report),
    history: earlier && rerunCard(earlier, job),
    applyRemedy: attempt(rerun),
    tensor: query.get("tensor"),
    onTensor: (tensor) => remember(`#/jobs/${job.id}${search({ tensor })}`),
  });
}

function downloads(job, { pictures = [] }) {
  const link = (file) => ({ href: url(`jobs/${job.id}/${file}`), download: "" });
  const exports = [
    ["report.html", "Report as one HTML page"],
    pictures.length && ["report.html?pictures=true", "The same, with pictures of your data"],
    ["report", "Report as JSON"],
    ["statistics.csv", "Tensor statistics as CSV"],
    ...(job.format === "litertlm" ? [] : C_ARRAY),
    ["log", "Log"],
  ].filter(Boolean);
  return h(
    "div.row",
    h("a.button.primary", link("model"), icon("download"), `Download .${job.format ?? "tflite"}`),
    menu(
      "More",
      exports.map(([file, label]) => h("a", link(file), label)),
    ),
  );
}

async function noResult(job, { signal }) {
  const again = h("a.button.primary", { href: `#/new?from=${job.id}` }, "Change and run again");
  if (job.status === "cancelled") {
    return h("div.card", emptyState("stop", h("h2", "Cancelled"), "The job made no file.", again));
  }
  const log = await get(`jobs/${job.id}/log`, signal);
  const role = Object.keys(DATA_ROLES).find((key) => job.error.field === `${key}_id`);
  const culprit = role && [` on its ${DATA_ROLES[role]}, `, h("bdi", job[`${role}_name`])];
  return h(
    "div.card",
    notice(
      "bad",
      ["The job failed", culprit],
      h("p", job.error.message),
      h("div.change", again, h("code", job.error.code)),
    ),
    log && codeBlock("Log", log),
  );
}
