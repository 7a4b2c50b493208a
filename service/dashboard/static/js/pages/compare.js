// The results of one model: size against quality, and what differs in their recipes.
import { get, newest } from "../app/api.js";
import { statusBadge } from "../app/job-parts.js";
import { describeRecipe, flatten } from "../app/recipes.js";
import { emptyState, pageHead } from "../app/states.js";
import { legend, sizeAgainstQuality } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { bytes, decibels, milliseconds, percent, plural } from "../lib/format.js";
import { card, name, pagedTable, select } from "../lib/widgets.js";
import { VERDICTS } from "../result/verdict.js";

export async function comparePage({ id, signal }) {
  const { items: recent } = await newest("jobs", signal, { status: "succeeded" });
  id ??= recent[0]?.model_id;
  const title = ["Compare", "The results of one model, side by side."];
  if (!id) return [pageHead(...title), nothing("#/new")];
  const page = await newest("jobs", signal, { status: "succeeded", model_id: id });
  // Results outlive their model, so its name comes from them where it can.
  const shown = page.items[0]?.model_name ?? (await get(`models/${id}`, signal)).name;
  const models = new Map([...recent.map((job) => [job.model_id, job.model_name]), [id, shown]]);
  const onchange = ({ target }) => (location.hash = `#/compare/${target.value}`);
  const picker = h("label.row.picker", "Model", select({ onchange }, [...models], id));
  const jobs = page.items.toReversed().map((job, index) => ({ ...job, tag: `#${index + 1}` }));
  const source = `${page.next ? "The newest " : ""}${plural(jobs.length, "result")}`;
  return [
    pageHead(...title, picker),
    jobs.length
      ? h("div.stack", chartCard(jobs, source), tableCard(jobs))
      : nothing(`#/new?model=${id}`),
  ];
}

function nothing(href) {
  const start = h("a.button.primary", { href }, "Start a job");
  const text = "Run a model with two or more recipes, and see what each costs and gains.";
  return h("div.card", emptyState("chart", h("h2", "No results to compare"), text, start));
}

function chartCard(jobs, source) {
  const points = jobs.map((job) => ({
    ...job,
    label: `${job.tag} ${describeRecipe(job.recipe)}`,
    token: VERDICTS[job.verdict].tone,
  }));
  return card(
    "Size against quality",
    `${source} from a source of ${bytes(jobs[0].source_bytes)}. Up and to the left is better.`,
    h(
      "div.tall",
      sizeAgainstQuality(points, (job) => (location.hash = `#/jobs/${job.id}`)),
    ),
    legend(Object.values(VERDICTS).map(({ tone, label }) => [tone, label])),
  );
}

function tableCard(jobs) {
  const settings = new Map(jobs.map((job) => [job, settingsOf(job)]));
  const all = [...settings.values()];
  const differing = [...new Set(all.flatMap((each) => [...each.keys()]))].filter((key) =>
    all.some((each) => each.get(key)?.identity !== all[0].get(key)?.identity),
  );
  const differences = (job) => {
    const own = differing.filter((key) => settings.get(job).has(key));
    const chip = (key) => h("li", h("span.hint", key), name(settings.get(job).get(key).text));
    return own.length ? h("ul.chips", own.map(chip)) : h("span.hint", "defaults");
  };
  const columns = [
    ["Job", (job) => h("a.strong", { href: `#/jobs/${job.id}` }, job.tag)],
    ["Verdict", statusBadge, "minor"],
    ["Size", (job) => bytes(job.bytes), "number"],
    ["SQNR", (job) => decibels(job.sqnr_db), "number"],
    ["Agreement", (job) => percent(job.agreement), "number minor"],
    ["Latency", (job) => milliseconds(job.latency_ms), "number minor"],
    differing.length && ["What differs", differences, "differences"],
  ];
  const hint = differing.length
    ? "Only the settings that differ are shown. One that a job does not list was at its default."
    : "Nothing differs in the recipes or the data.";
  return card("Recipes", hint, pagedTable("Results", columns.filter(Boolean), jobs, 20));
}

/** Two datasets may share a name, so a setting has an identity beside its text. */
function settingsOf(job) {
  const rows = [
    ...flatten(job.recipe).map(([key, text]) => [key, { text, identity: text }]),
    ["data", { text: job.dataset_name, identity: job.dataset_id }],
    ["evaluation data", { text: job.eval_dataset_name, identity: job.eval_dataset_id }],
  ];
  return new Map(rows.filter(([, { text }]) => text != null));
}
