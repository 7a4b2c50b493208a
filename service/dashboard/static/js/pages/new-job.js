// The form for a job: empty, or filled in from an earlier job (`from`) or an upload.
import { get, newest } from "../app/api.js";
import { submitJob } from "../app/job-parts.js";
import { attempt, pageHead } from "../app/states.js";
import { commandBlocks } from "../form/commands.js";
import { recipeForm } from "../form/recipe.js";
import { sourcePicker } from "../form/source.js";
import { fill, h } from "../lib/dom.js";
import { card } from "../lib/widgets.js";

const SOURCES = {
  model_id: ["models", "Model", ".tflite, .keras, .h5, .pb, or a zipped SavedModel"],
  dataset_id: ["datasets", "Calibration data", ".npy, .npz, CSV, or zipped images"],
  eval_dataset_id: ["datasets", "Evaluation data", "Other samples, to measure the result"],
};

export async function newJobPage({ query, signal, session }) {
  const [models, datasets, limits, earlier] = await Promise.all([
    newest("models", signal),
    newest("datasets", signal),
    get("limits", signal),
    query.has("from") && get(`jobs/${encodeURIComponent(query.get("from"))}`, signal),
  ]);
  const start = earlier || { model_id: query.get("model"), dataset_id: query.get("dataset") };
  const stored = { models: models.items, datasets: datasets.items };
  const sources = Object.entries(SOURCES).map(([key, [collection, label, formats]]) => ({
    key,
    ...sourcePicker({ collection, label, formats, stored: stored[collection], limits, signal }),
  }));
  const [model, data, evalData] = sources;
  const recipe = recipeForm(start.recipe ?? {});
  const [commands, trouble] = [h("div.stack"), h("p.error", { role: "alert" })];

  function request() {
    const ids = sources.map((source) => [source.key, source.chosen()?.id]);
    return { ...Object.fromEntries(ids), recipe: recipe.read() };
  }

  function update() {
    recipe.adviseOn(model.chosen(), data.chosen());
    try {
      const names = sources.map((source) => source.chosen()?.name);
      fill(commands, commandBlocks(request(), names, session.keys_required));
    } catch {
      // A half-typed value keeps the last commands; submitting says what is wrong with it.
    }
  }

  function showError({ field, message }) {
    const source = sources.find(({ key }) => key === field);
    if (source) source.setError(message);
    else if (field?.startsWith("recipe")) recipe.setError(field.slice("recipe.".length), message);
    else fill(trouble, message);
  }

  const submit = attempt(async () => {
    fill(trouble);
    recipe.clearErrors();
    const uploaded = await Promise.all(sources.map((source) => source.settled()));
    if (!uploaded.every(Boolean) || signal.aborted) return;
    if (!model.chosen()) return model.setError("Drop in a model, or pick an earlier one.");
    try {
      await submitJob(request());
    } catch (error) {
      showError(error);
    }
  });

  const form = h(
    "form.new-job",
    { novalidate: true, oninput: update, onsubmit: (event) => submit(event.preventDefault()) },
    h(
      "div.stack",
      card(
        "Files",
        "Data is optional, but integer activations need it, unless the model was trained for them.",
        model.element,
        h("div.halves", data.element, evalData.element),
      ),
      card("Recipe", "The defaults suit most models.", recipe.element),
    ),
    card(
      "Run",
      "Here, or with one of these commands.",
      h("button.primary", "Quantize"),
      trouble,
      commands,
    ),
  );
  for (const source of sources) source.choose(start[source.key]);
  update();
  if (earlier.error) requestAnimationFrame(() => showError(earlier.error));
  return [pageHead("New job", "Turn a model into an integer .tflite file, and check it."), form];
}
