// The form for a job: empty, or filled in from a draft, an earlier job (`from`) or an upload.
import { get, newest } from "../app/api.js";
import { MAX_NAME, submitJob } from "../app/job-parts.js";
import { pageHead } from "../app/states.js";
import { warnOnLeaving } from "../app/visit.js";
import { commandBlocks } from "../form/commands.js";
import { draftStore } from "../form/draft.js";
import { field } from "../form/field.js";
import { filesForm } from "../form/files.js";
import { recipeForm } from "../form/recipe.js";
import { fill, h } from "../lib/dom.js";
import { card } from "../lib/widgets.js";

const FILES_HINT =
  "Data is optional, but integer activations need it, unless the model was trained for them.";

export async function newJobPage({ query, signal, session, reload }) {
  const [models, datasets, limits, earlier] = await Promise.all([
    newest("models", signal),
    newest("datasets", signal),
    get("limits", signal),
    query.has("from") ? get(`jobs/${encodeURIComponent(query.get("from"))}`, signal) : null,
  ]);
  const drafts = draftStore(session.project);
  const files = filesForm({ models: models.items, datasets: datasets.items }, limits, signal);
  const [model, data] = files.sources;
  const recipe = recipeForm();
  const title = field("Name", h("input", { maxlength: MAX_NAME, placeholder: "Optional" }));
  const places = [...files.sources, ...recipe.places, title];
  const [commands, trouble] = [h("div.stack"), h("p.error", { role: "alert" })];
  const run = h("button.primary", "Quantize");
  const waiting = h("div.waiting", { role: "status" });
  // The service's objection stands until its field changes, which `was` tells.
  let refusal;
  // Quantize was pressed, and the job goes as soon as its files are there.
  let wanted = false;

  const save = () => ({
    name: title.control.value,
    files: files.sources.map((source) => source.save()),
    recipe: recipe.save(),
  });
  const contentOf = (place) => JSON.stringify(place.save?.() ?? recipe.save());

  /** The one reading of the form, from which the commands and the submitted job both come. */
  function read() {
    const [chosen, filled] = [files.read(), recipe.read()];
    const name = title.control.value.trim() || undefined;
    const request = { name, ...chosen.files, recipe: filled.recipe, rerun_of: earlier?.id };
    return { request, problems: [...chosen.problems, ...filled.problems] };
  }

  function update() {
    recipe.adviseOn(model.state().item, data.state().item);
    const { request, problems } = read();
    if (refusal && refusal.was !== contentOf(refusal.place)) refusal = undefined;
    for (const place of places) {
      place.setError([...problems, refusal].find((each) => each?.place === place)?.message);
    }
    const states = files.sources.map((source) => source.state());
    fill(
      commands,
      problems.length
        ? h("p.hint", `The commands come back once "${problems[0].place.label}" is put right.`)
        : commandBlocks(request, states, session.keys_required),
    );
    if (wanted) proceed(request, problems);
  }

  function proceed(request, problems) {
    if (problems.length) {
      setWanted(false);
      problems[0].place.focus();
    } else if (!model.state().name && !model.state().id) {
      setWanted(false);
      refuse({ field: "model_id", message: "Drop in a model, or pick an earlier one." });
    } else if (!files.awaited()) {
      setWanted(false);
      send(request);
    }
  }

  function setWanted(now) {
    wanted = run.disabled = now;
    function onclick() {
      setWanted(false);
      run.focus();
    }
    const cancel = h("button.small", { type: "button", onclick }, "Cancel");
    const words = h("span.hint", "The job starts when the upload ends. Stay on this page.");
    fill(waiting, now && [h("span.spinner"), words, cancel]);
  }

  async function send(request) {
    run.disabled = true;
    try {
      await submitJob(request, () => signal.aborted || drafts.close(save()));
    } catch (error) {
      run.disabled = false;
      refuse(error);
    }
  }

  function refuse({ field: path, message }) {
    const place = path?.startsWith("recipe")
      ? recipe.placeOf(path.slice("recipe.".length))
      : path === "name"
        ? title
        : files.sources.find(({ role }) => path?.startsWith(`${role}_`));
    // Beside its own control, a complaint need not name its field.
    const words = place?.kind
      ? message.replace(/^Recipe field \S+: (.)/, (_, c) => c.toUpperCase())
      : message;
    refusal = place && { place, message: words, was: contentOf(place) };
    fill(trouble, !place && message);
    update();
    (place ?? run).focus();
  }

  function onsubmit(event) {
    event.preventDefault();
    refusal = undefined;
    fill(trouble);
    setWanted(true);
    update();
  }

  const draft = drafts.load();
  if (draft) recipe.restore(draft.recipe);
  else recipe.fillIn(earlier?.recipe ?? {});
  title.control.value = draft?.name ?? earlier?.name ?? "";
  files.sources.forEach(({ role, choose }, index) => {
    const given = {
      id: earlier?.[`${role}_id`] ?? query.get(role),
      name: earlier?.[`${role}_name`],
    };
    choose(draft?.files[index] ?? given);
  });
  update();
  if (earlier?.error && !draft) requestAnimationFrame(() => refuse(earlier.error));

  let saved = save();
  function oninput() {
    const now = save();
    // Whoever removes a file is likely to bring another, so the job does not start without it.
    if (saved.files.some((file, index) => file.name && !now.files[index].name)) setWanted(false);
    if (JSON.stringify(now) !== JSON.stringify(saved)) drafts.save((saved = now));
    fill(trouble);
    update();
  }
  function startOver() {
    drafts.close();
    reload();
  }
  warnOnLeaving(
    () => files.isUploading() && `The upload will stop${wanted ? ", and no job will start" : ""}.`,
  );
  const form = h(
    "form.new-job",
    { novalidate: true, oninput, onsubmit },
    h(
      "div.stack",
      card("Files", FILES_HINT, files.elements),
      card("Recipe", "The defaults suit most models.", recipe.element),
    ),
    card(
      "Run",
      "Here, or with one of these commands.",
      title.element,
      run,
      waiting,
      trouble,
      commands,
    ),
  );
  const reset = h("button", { onclick: startOver }, "Start over");
  return [
    pageHead("New job", "Turn a model into an integer .tflite file, and check it.", reset),
    form,
  ];
}
