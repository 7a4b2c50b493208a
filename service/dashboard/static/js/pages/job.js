// One job: its progress, then its result or why there is none.
import { follow, get, isActive, search, url } from "../app/api.js";
import { cancelJob, deleteJob, submitJob } from "../app/job-parts.js";
import { describeRecipe, merge } from "../app/recipes.js";
import { attempt, emptyState, iconButton, pageHead, remember } from "../app/states.js";
import { fill, h, icon } from "../lib/dom.js";
import { duration, moment } from "../lib/format.js";
import { codeBlock, notice } from "../lib/widgets.js";
import { resultView } from "../result/view.js";

const RETRY_MS = 2000;
const STAGES = {
  load: "Loading the model",
  clean: "Cleaning up the graph",
  calibrate: "Measuring ranges on your data",
  improve: "Searching for less error",
  lower: "Writing the integer model",
  check: "Checking the file",
  compare: "Running it beside the source",
  report: "Writing the report",
};
const EXPORTS = [
  ["report.html", "Report as one HTML page"],
  ["report", "Report as JSON"],
  ["statistics.csv", "Tensor statistics as CSV"],
  ["model.cc", "C array (.cc)"],
  ["model.h", "C header (.h)"],
  ["log", "Log"],
];

export async function jobPage(route) {
  const job = await get(`jobs/${route.id}`, route.signal);
  const body = isActive(job) ? progress : job.status === "succeeded" ? result : noResult;
  return [head(job), await body(job, route)];
}

function head(job) {
  const seconds =
    job.started_at &&
    job.finished_at &&
    (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  const about = [
    describeRecipe(job.recipe),
    job.dataset_name && ["data from ", h("bdi", job.dataset_name)],
    moment(job.created_at),
    seconds && `took ${duration(seconds)}`,
  ];
  const remove = attempt(async () => (await deleteJob(job)) && location.replace("#/jobs"));
  return pageHead(
    h("bdi", job.model_name),
    about.filter(Boolean).map((part, index) => [index > 0 && " · ", part]),
    h("a.button", { href: `#/new?from=${job.id}` }, icon("again"), "Run again with changes"),
    h("a.button", { href: `#/compare/${job.model_id}` }, icon("chart"), "Compare"),
    !isActive(job) && iconButton("trash", "Delete", { onclick: remove }),
  );
}

function progress(job, { signal, reload }) {
  const [stage, done] = [h("h2", { "aria-live": "polite" }), h("p.hint")];
  const bar = h("progress", { "aria-label": "Progress" });
  function update(now) {
    if (!isActive(now)) return reload();
    const doing = now.status === "queued" ? "Waiting for a worker" : STAGES[now.progress.stage];
    if (stage.textContent !== doing) fill(stage, doing ?? "Working");
    bar.value = now.progress.fraction;
    fill(done, `${Math.round(100 * bar.value)}% done. The job goes on if you leave this page.`);
  }
  function lost(forGood) {
    fill(done, "Lost touch with the service. Trying again.");
    if (forGood) setTimeout(() => signal.aborted || reload(), RETRY_MS);
  }
  update(job);
  follow(job.id, signal, update, lost);
  const cancel = h("button", { onclick: attempt(() => cancelJob(job)) }, "Cancel");
  return h("div.card", h("div.empty.working", h("span.spinner"), stage, bar, done, cancel));
}

async function result(job, { query, signal }) {
  const { model_id, dataset_id, eval_dataset_id } = job;
  return resultView(await get(`jobs/${job.id}/report`, signal), {
    download: downloads(job),
    applyRemedy: attempt((change) =>
      submitJob({ model_id, dataset_id, eval_dataset_id, recipe: merge(job.recipe, change) }),
    ),
    tensor: query.get("tensor"),
    onTensor: (tensor) => remember(`#/jobs/${job.id}${search({ tensor })}`),
  });
}

function downloads(job) {
  const link = (file) => ({ href: url(`jobs/${job.id}/${file}`), download: "" });
  const menu = h(
    "details.menu",
    {
      onkeydown: ({ key }) => key === "Escape" && menu.removeAttribute("open"),
      onfocusout: ({ relatedTarget }) =>
        menu.contains(relatedTarget) || menu.removeAttribute("open"),
    },
    h("summary.button", "More", icon("more")),
    h(
      "ul",
      { tabindex: -1 },
      EXPORTS.map(([file, label]) => h("li", h("a", link(file), label))),
    ),
  );
  return h(
    "div.row",
    h("a.button.primary", link("model"), icon("download"), "Download .tflite"),
    menu,
  );
}

async function noResult(job, { signal }) {
  const again = h("a.button.primary", { href: `#/new?from=${job.id}` }, "Change and run again");
  if (job.status === "cancelled") {
    return h("div.card", emptyState("stop", h("h2", "Cancelled"), "The job made no file.", again));
  }
  const log = await get(`jobs/${job.id}/log`, signal);
  return h(
    "div.card",
    notice(
      "bad",
      "The job failed",
      h("p", job.error.message),
      h("div.change", again, h("code", job.error.code)),
    ),
    log && codeBlock("Log", log),
  );
}
