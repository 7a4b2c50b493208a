// The list of jobs, kept live by polling: a stream for each would use up the browser's connections.
import { get, isActive, search, url } from "../app/api.js";
import { STATUSES, cancelJob, deleteJob, statusBadge } from "../app/job-parts.js";
import { describeRecipe } from "../app/recipes.js";
import { attempt, cursorPager, emptyState, iconButton, pageHead, remember } from "../app/states.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, decibels, duration, moment, percent, plural } from "../lib/format.js";
import { name, select, table, tile } from "../lib/widgets.js";

const PAGE_SIZE = 20;
const POLL_MS = { busy: 700, idle: 4000, typing: 150 };

export async function jobsPage({ query, signal }) {
  const filter = { q: query.get("q"), status: query.get("status"), cursor: query.get("cursor") };
  const [tiles, list] = [h("dl.tiles"), h("div.job-list")];
  const trouble = h("p.error", { role: "status" });
  const bars = new Map();
  let timer, drawn, lastAsked;

  async function refresh() {
    const asked = (lastAsked = get("jobs", signal, { ...filter, limit: PAGE_SIZE }));
    const page = await asked;
    // Progress alone moves a bar in place, so that no button is swapped from under a click.
    const state = JSON.stringify([filter, page.next, page.items.map((job) => job.id + job.status)]);
    const summary = state !== drawn && (await get("summary", signal));
    if (asked !== lastAsked) return page;
    if (summary) {
      drawn = state;
      fill(tiles, summaryTiles(summary));
      draw(page);
    }
    for (const job of page.items) bars.get(job.id)?.(job.progress);
    pollIn(page.items.some(isActive) ? POLL_MS.busy : POLL_MS.idle);
    return page;
  }

  function pollIn(delay) {
    clearTimeout(timer);
    timer = setTimeout(async () => {
      if (signal.aborted) return;
      if (document.hidden) return pollIn(POLL_MS.busy);
      try {
        await refresh();
        fill(trouble);
      } catch (error) {
        fill(trouble, error.message);
        pollIn(POLL_MS.idle);
      }
    }, delay);
  }

  function draw({ items, next }) {
    const focused = list.contains(document.activeElement) && document.activeElement.dataset.key;
    const link = (cursor) => `#/jobs${search({ ...filter, cursor })}`;
    bars.clear();
    fill(
      list,
      items.length
        ? table("Jobs", columns(bars, refresh), items)
        : emptyState("file", h("h2", "No jobs here"), "Try another name or status."),
      cursorPager(filter.cursor, next, link),
    );
    if (focused) list.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
  }

  const label = "Find a model by name";
  const words = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: filter.q,
  });
  const choices = Object.entries(STATUSES).map(([key, status]) => [key, status.label]);
  const status = select(
    { "aria-label": "Status" },
    [["", "Any status"], ...choices],
    filter.status,
  );
  function oninput() {
    Object.assign(filter, { q: words.value.trim(), status: status.value, cursor: null });
    remember(`#/jobs${search(filter)}`);
    pollIn(POLL_MS.typing);
  }

  const { items } = await refresh();
  if (!items.length && !search(filter)) {
    clearTimeout(timer);
    return welcome();
  }
  return [
    pageHead("Jobs", "Newest first.", h("a.button.primary", { href: "#/new" }, "New job")),
    h(
      "div.stack",
      h("div.card.flush", tiles),
      h("div.card", h("div.filters", { oninput }, words, status), trouble, list),
    ),
  ];
}

function summaryTiles({ jobs, verdicts, ...totals }) {
  const attention = verdicts.degraded + verdicts.goal_missed;
  return [
    tile(
      "Results",
      count(jobs.succeeded),
      `${count(attention)} not OK, ${plural(jobs.failed, "failed job")}`,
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
  const model = (job) => [
    h("a.strong", { href: `#/jobs/${job.id}`, "data-key": job.id }, name(job.model_name)),
    h("span.hint", name(describeRecipe(job.recipe))),
  ];
  function status(job) {
    if (job.status !== "running") return statusBadge(job);
    const [stage, bar] = [h("span.hint"), h("progress", { "aria-label": "Progress" })];
    bars.set(job.id, (progress) => {
      bar.value = progress.fraction;
      fill(stage, `${progress.stage}, ${Math.round(100 * progress.fraction)}%`);
    });
    return h("div.running", stage, bar);
  }
  function actions(job) {
    const button = (symbol, label, attributes) =>
      iconButton(symbol, label, { ...attributes, "data-key": job.id + symbol });
    const change = (action) => ({ onclick: attempt(() => action(job).then(refresh)) });
    return h(
      "div.row.actions",
      job.status === "succeeded" &&
        button("download", "Download", { href: url(`jobs/${job.id}/model`), download: "" }),
      button("again", "Run again with changes", { href: `#/new?from=${job.id}` }),
      isActive(job)
        ? button("stop", "Cancel", change(cancelJob))
        : button("trash", "Delete", change(deleteJob)),
    );
  }
  return [
    ["Model", model, "grow"],
    ["Status", status],
    ["Size", (job) => bytes(job.bytes), "number"],
    ["SQNR", (job) => decibels(job.sqnr_db), "number"],
    ["Agreement", (job) => percent(job.agreement), "number"],
    ["Created", (job) => h("span.hint", moment(job.created_at)), "number"],
    [h("span.unseen", "Actions"), actions],
  ];
}

function welcome() {
  const steps = [
    ["Upload", "A Keras, SavedModel or .tflite model, and a few hundred samples of its input."],
    ["Quantize", "The defaults suit most models. Pick a device or a goal if you have one."],
    ["Check", "Each file is run beside its source, so you see what it lost, and where."],
  ];
  return h(
    "div.card.welcome",
    emptyState(
      "chart",
      h("h1", "Make your first integer model"),
      ["No model at hand? ", h("code", "fewbits example DIR"), " writes one, with data."],
      h("a.button.primary", { href: "#/new" }, "Start a job"),
    ),
    h(
      "ol",
      steps.map(([title, text]) => h("li", h("h2", title), h("p.hint", text))),
    ),
  );
}
