// The list of jobs, kept live by polling: a stream for each would use up the browser's connections.
import { get, isActive, search } from "../app/api.js";
import {
  QUALITY_COLUMNS,
  STATUSES,
  cancelJob,
  deleteJob,
  downloadButton,
  jobTitle,
  statusBadges,
} from "../app/job-parts.js";
import { describeRecipe } from "../app/recipes.js";
import {
  POLL_MS,
  attempt,
  cursorPager,
  describeRetention,
  emptyState,
  iconButton,
  keepLive,
  pageHead,
} from "../app/states.js";
import { remember } from "../app/visit.js";
import { fill, h, refill } from "../lib/dom.js";
import { bytes, count, duration, moment, plural } from "../lib/format.js";
import { describeStage } from "../lib/stages.js";
import { name, select, table, tile } from "../lib/widgets.js";
import { VERDICTS } from "../result/verdict.js";
import { welcome } from "./welcome.js";

const PAGE_SIZE = 20;
const FILTERS = ["q", "status", "verdict", "cursor"];

export async function jobsPage({ query, signal, reload }) {
  const filter = Object.fromEntries(FILTERS.map((key) => [key, query.get(key)]));
  const link = (cursor) => `#/jobs${search({ ...filter, cursor })}`;
  const [tiles, list] = [h("dl.tiles"), h("div.job-list")];
  const bars = new Map();
  let drawn, lastAsked, isEmpty;

  async function refresh() {
    const jobs = get("jobs", signal, { ...filter, limit: PAGE_SIZE });
    const asked = (lastAsked = Promise.all([jobs, get("summary", signal)]));
    const [page, summary] = await asked;
    if (asked !== lastAsked) return true;
    if (filter.cursor && !page.items.length) {
      remember(link((filter.cursor = null)));
      return refresh();
    }
    const wasEmpty = isEmpty;
    isEmpty = !page.items.length && !search(filter);
    if (wasEmpty && !isEmpty) return reload();
    fill(tiles, summaryTiles(summary));
    // Progress alone moves a bar in place, so that no button is swapped from under a click.
    const state = JSON.stringify([
      filter,
      page.next,
      page.items.map((j) => j.id + j.status + j.name),
    ]);
    if (state !== drawn) draw(page);
    drawn = state;
    for (const job of page.items) bars.get(job.id)?.(job.progress);
    return summary.jobs.queued + summary.jobs.running > 0;
  }

  function draw({ items, next }) {
    bars.clear();
    refill(
      list,
      items.length
        ? table("Jobs", columns(bars, refresh), items)
        : emptyState("file", h("h2", "No jobs here"), "Try another name, status or verdict."),
      cursorPager(filter.cursor, next, link),
    );
  }

  const [limits] = await Promise.all([get("limits", signal), refresh()]);
  const { trouble, pollIn } = keepLive(signal, refresh);
  if (isEmpty) return welcome();

  const label = "Find a job or a model by name";
  const words = { type: "search", placeholder: label, "aria-label": label, maxlength: 200 };
  const controls = {
    q: h("input", { ...words, value: filter.q }),
    status: filterBy("Status", STATUSES, filter.status),
    verdict: filterBy("Verdict", VERDICTS, filter.verdict),
  };
  function oninput() {
    for (const [key, control] of Object.entries(controls)) filter[key] = control.value.trim();
    remember(link((filter.cursor = null)));
    pollIn(POLL_MS.typing);
  }
  return [
    pageHead(
      "Jobs",
      `Newest first.${describeRetention(limits)}`,
      h("a.button.primary", { href: "#/new" }, "New job"),
    ),
    h(
      "div.stack",
      h("div.card.flush", tiles),
      h("div.card", h("div.filters", { oninput }, Object.values(controls)), trouble, list),
    ),
  ];
}

function filterBy(label, kinds, value) {
  const choices = Object.entries(kinds).map(([key, kind]) => [key, kind.label]);
  return select({ "aria-label": label }, [["", `Any ${label.toLowerCase()}`], ...choices], value);
}

function summaryTiles({ jobs, verdicts, ...totals }) {
  return [
    tile(
      "Results",
      count(jobs.succeeded),
      `${count(jobs.succeeded - verdicts.ok)} not OK, ${plural(jobs.failed, "failed job")}`,
    ),
    tile("Running", count(jobs.running), `${plural(jobs.queued, "job")} in the queue`),
    tile("Saved", bytes(totals.bytes_saved), `of ${bytes(totals.source_bytes)} in all`),
    tile(
      "Mean time",
      duration(totals.mean_run_seconds),
      jobs.succeeded ? `longest ${duration(totals.max_run_seconds)}` : "no result yet",
    ),
  ];
}

function columns(bars, refresh) {
  function title(job) {
    const about = [job.name && job.model_name, describeRecipe(job.recipe), moment(job.created_at)];
    return [
      h("a.strong", { href: `#/jobs/${job.id}`, "data-key": job.id }, name(jobTitle(job))),
      h("span.hint", name(about.filter(Boolean).join(" · "))),
    ];
  }
  function status(job) {
    if (job.status !== "running") return statusBadges(job);
    const [stage, bar] = [h("span.hint"), h("progress", { "aria-label": "Progress" })];
    bars.set(job.id, (progress) => {
      bar.value = progress.fraction;
      fill(stage, describeStage(progress.stage));
    });
    return h("div.running", stage, bar);
  }
  function actions(job) {
    const button = (symbol, label, attributes) =>
      iconButton(symbol, label, { ...attributes, "data-key": `${job.id} ${symbol}` });
    const change = (action) => ({ onclick: attempt(() => action(job).then(refresh)) });
    return h(
      "div.row.actions",
      job.status === "succeeded" && downloadButton(job),
      button("again", "Run again with changes", { href: `#/new?from=${job.id}` }),
      isActive(job)
        ? button("stop", "Cancel", change(cancelJob))
        : button("trash", "Delete", change(deleteJob)),
    );
  }
  return [
    ["Job", title, "grow"],
    ["Status", status],
    ["Size", (job) => bytes(job.bytes), "number"],
    ...Object.values(QUALITY_COLUMNS),
    [h("span.unseen", "Actions"), actions],
  ];
}
