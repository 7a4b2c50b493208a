// The three files of a job.
import { h } from "../lib/dom.js";
import { sourcePicker } from "./source.js";

// By the prefix of a job's fields: the collection, the label and the formats.
const ROLES = {
  model: ["models", "Model", ".onnx, .tflite, .keras, .h5, .pb, .litertlm, or a zipped folder"],
  dataset: ["datasets", "Calibration data", ".npy, .npz, CSV, or zipped images or text"],
  eval_dataset: ["datasets", "Evaluation data", "Other samples, to measure the result"],
};
const MODEL = /\.(tflite|keras|h5|hdf5|pb|onnx|litertlm)$/i;
const ARCHIVE = /\.(zip|tar|tgz|tar\.\w+)$/i;
const DATA = /\.(npy|npz|csv|tsv)$/i;
const FOR_EVALUATION = /(?<![a-z])(eval|val|test)/i;

/** A model and its data that were dropped together, by role, if their names tell them apart. */
function sortByRole(files) {
  const named = (pattern, among = files) => among.filter((file) => pattern.test(file.name));
  const models = named(MODEL).length ? named(MODEL) : named(ARCHIVE);
  const data = [...named(DATA), ...named(ARCHIVE)].filter((file) => !models.includes(file));
  const evaluation = data.length > 1 ? named(FOR_EVALUATION, data) : [];
  const calibration = data.filter((file) => !evaluation.includes(file));
  const isClear = models.length === 1 && calibration.length === 1 && evaluation.length <= 1;
  if (!isClear || 1 + data.length !== files.length) return null;
  return { model: models[0], dataset: calibration[0], eval_dataset: evaluation[0] };
}

/** `stored` has the earlier uploads of each collection. */
export function filesForm(stored, limits, signal) {
  function onSeveral(files) {
    const sorted = sortByRole(files);
    for (const source of sources) sorted?.[source.role] && source.take(sorted[source.role]);
    return Boolean(sorted);
  }
  const sources = Object.entries(ROLES).map(([role, [collection, label, formats]]) => {
    const options = { collection, label, formats, limits, signal, onSeveral };
    return { role, ...sourcePicker({ ...options, stored: stored[collection] }) };
  });
  const [model, data, evalData] = sources;

  /** Gives the job's fields, and the `{ place, message }` of each file that cannot be used. */
  function read() {
    const fields = sources.flatMap(({ role, state }) => [
      [`${role}_id`, state().id],
      [`${role}_name`, state().name],
    ]);
    const broken = sources.filter((source) => source.state().problem);
    const problems = broken.map((place) => ({ place, message: place.state().problem }));
    return { files: Object.fromEntries(fields), problems };
  }

  return {
    elements: [model.element, h("div.halves", data.element, evalData.element)],
    sources,
    read,
    /** The source that is still on its way, if any. */
    awaited: () => sources.find((source) => source.state().arrival),
    isUploading: () => sources.some(({ state }) => state().arrival && !state().id),
  };
}
