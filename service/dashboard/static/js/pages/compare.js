// The results of one model: size against quality, and what differs in their recipes.
import { everything, get } from "../app/api.js";
import { withId } from "../app/differences.js";
import { worstSqnr } from "../app/job-parts.js";
import { describeRecipe } from "../app/recipes.js";
import { emptyState, keepLive, pageHead } from "../app/states.js";
import { remember } from "../app/visit.js";
import { legend, sizeAgainstQuality } from "../lib/charts.js";
import { h, refill } from "../lib/dom.js";
import { bytes, moment, plural } from "../lib/format.js";
import { menu } from "../lib/menu.js";
import { card, name } from "../lib/widgets.js";
import { VERDICTS, describeSamples, verdictsOf } from "../result/verdict.js";
import { resultsCard } from "./results-table.js";

export async function comparePage({ id, signal }) {
  const [picker, body] = [h("div.picker"), h("div.stack")];
  const order = { by: "Job", sign: -1 };
  const results = (params) => everything("jobs", signal, { status: "succeeded", ...params });
  let seen, drawn;

  async function refresh() {
    // The totals change with every result, and cost one small call.
    const { jobs: counts, result_bytes: size } = await get("summary", signal);
    const totals = `${counts.succeeded} ${size}`;
    if (totals === seen) return;
    const latest = await results({ latest_per_model: true });
    if (!id && latest.length) remember(`#/compare/${(id = latest[0].model_id)}`);
    const own = id ? await results({ model_id: id }) : [];
    // Results outlive their model, so its name comes from them where it can.
    const shown = id && (own[0]?.model_name ?? (await get(`models/${id}`, signal)).name);
    refill(picker, id && modelMenu(latest, id, shown));
    const state = own.map((job) => job.id).join();
    if (state !== drawn) draw(own);
    [seen, drawn] = [totals, state];
  }

  function draw(own) {
    const jobs = own.toReversed().map((job, i) => ({ ...job, number: i + 1, tag: `#${i + 1}` }));
    refill(body, jobs.length ? [chartCard(jobs), resultsCard(jobs, order)] : nothing(id));
  }

  await refresh();
  const head = pageHead("Compare", "The results of one model, side by side.", picker);
  return [head, keepLive(signal, refresh).trouble, body];
}

/** `latest` has the newest result of each model. */
function modelMenu(latest, id, shown) {
  const namesakes = Map.groupBy(latest, (job) => job.model_name);
  const told = (text, modelId) =>
    namesakes.get(text)?.some((job) => job.model_id !== modelId) ? withId(text, modelId) : text;
  const item = (job) =>
    h(
      "a",
      { href: `#/compare/${job.model_id}`, "aria-current": job.model_id === id && "true" },
      name(told(job.model_name, job.model_id)),
      h("span.hint", `${bytes(job.source_bytes)}, last run ${moment(job.created_at)}`),
    );
  const label = [h("span.hint", "Model "), h("bdi", told(shown, id))];
  return latest.length ? menu(label, latest.map(item), { "data-key": "model" }) : label;
}

function nothing(id) {
  const start = h("a.button.primary", { href: id ? `#/new?model=${id}` : "#/new" }, "Start a job");
  const text = "Run a model with two or more recipes, and see what each costs and gains.";
  return h("div.card", emptyState("chart", h("h2", "No results to compare"), text, start));
}

function chartCard(jobs) {
  const points = jobs.map((job) => ({
    ...job,
    sqnr_db: worstSqnr(job),
    label: `${job.tag} ${job.name ?? describeRecipe(job.recipe)}`,
    note: `measured on ${describeSamples(job.checked_on)}`,
    token: verdictsOf(job)[0].tone,
    hollow: job.checked_on?.source === "synthetic",
  }));
  const entries = Object.values(VERDICTS).map(({ tone, label }) => [tone, label]);
  if (points.some((point) => point.hollow)) entries.push(["hollow", "On synthetic input"]);
  const source = `${plural(jobs.length, "result")} from a source of ${bytes(jobs[0].source_bytes)}`;
  const open = (job) => (location.hash = `#/jobs/${job.id}`);
  return card(
    "Size against quality",
    `${source}. Up and to the left is better.`,
    h("div.tall", sizeAgainstQuality(points, "Worst output's SQNR (dB)", open)),
    legend(entries),
  );
}
