// The recipe as a form. Fields that have no control are kept as JSON.
import { isObject, merge } from "../app/recipes.js";
import { h } from "../lib/dom.js";
import { select } from "../lib/widgets.js";
import { CONTROLS } from "./controls.js";
import { field } from "./field.js";

const SCALING = ["preprocess.scale", "preprocess.mean", "preprocess.std"];
// A label, and the text for the three controls of SCALING.
const PRESETS = {
  none: ["None: the data is ready for the model", "", "", ""],
  raw: ["Raw values, as they are", "1", "0", "1"],
  unit: ["Pixels to 0…1", "1/255", "0", "1"],
  signed: ["Pixels to −1…1", "1/127.5", "1", "1"],
  imagenet: ["ImageNet mean and deviation", "1/255", "0.485, 0.456, 0.406", "0.229, 0.224, 0.225"],
  custom: ["Custom", "", "", ""],
};
const FORMULA = "Each value becomes (x × scale − mean) / deviation.";

const nest = (path, value) =>
  path.split(".").reduceRight((inner, key) => ({ [key]: inner }), value);

export function recipeForm(initial) {
  const fields = new Map(
    Object.entries(CONTROLS).map(([path, [label, kind, hint]]) => [
      path,
      { kind, ...field(label, kind.make(), hint) },
    ]),
  );
  const presets = Object.entries(PRESETS).map(([key, [label]]) => [key, label]);
  const preset = field(
    "Preprocessing",
    select({}, presets, initial.preprocess ? "custom" : "none"),
  );
  const more = field("Other fields, as JSON", h("textarea", { rows: 4, spellcheck: "false" }), [
    "Such as ",
    h("code", '{"overrides": [{"op": "SOFTMAX", "scheme": "float32"}]}'),
  ]);
  const leftOver = fillIn(fields, initial);
  if (Object.keys(leftOver).length) more.control.value = JSON.stringify(leftOver, null, 2);

  const row = (...paths) =>
    h(
      "div.fields",
      paths.map((path) => fields.get(path).element),
    );
  const scaling = row(...SCALING);
  scaling.hidden = !initial.preprocess;
  scaling.addEventListener("input", () => (preset.control.value = "custom"));
  preset.control.addEventListener("input", () => {
    const [, ...texts] = PRESETS[preset.control.value];
    SCALING.forEach((path, index) => (fields.get(path).control.value = texts[index]));
    scaling.hidden = preset.control.value === "none";
  });

  const goal = "The smallest file that reaches a quality, or the best one under a size.";
  const element = h(
    "div.recipe",
    h(
      "div.stack",
      row("scheme", "target", "effort"),
      row("weights.num_bits", "activations.num_bits", "io"),
      row("weights.narrow_range", "weights.per_axis"),
    ),
    h("div.stack", preset.element, scaling),
    h(
      "div.stack",
      h("div", h("h3", "Goal"), h("p.hint", `Optional. ${goal}`)),
      row("goal.min_sqnr_db", "goal.min_agreement", "goal.max_bytes"),
    ),
    h("details", { open: Boolean(more.control.value) }, h("summary", "Advanced"), more.element),
  );

  /** Throws an Error with a `field`, as the API would. */
  function read() {
    let recipe = scaling.hidden ? {} : { preprocess: {} };
    for (const [path, { kind, control }] of fields) {
      const value = blaming(path, () => kind.read(control));
      if (value !== undefined) recipe = merge(recipe, nest(path, value));
    }
    return merge(
      recipe,
      blaming("", () => parseObject(more.control.value)),
    );
  }

  function setError(path, message) {
    const within = (key) =>
      key === path || key.startsWith(`${path}.`) || path.startsWith(`${key}[`);
    const place = path === "preprocess" ? preset : fields.get([...fields.keys()].find(within));
    (place ?? more).setError(message);
  }

  function adviseOn(model, dataset) {
    const takesFloats = model?.inputs?.every((port) => port.type.startsWith("float"));
    const samples = dataset?.arrays?.filter((array) => !["y", "labels"].includes(array.name));
    const isRaw = takesFloats && samples?.length && samples.every((a) => a.type.includes("int"));
    const need = "The data holds integers and the model takes floats: choose how to scale them.";
    preset.setHint(scaling.hidden ? isRaw && h("span.advice", need) : FORMULA);
  }

  const clearErrors = () => [...fields.values(), preset, more].forEach((each) => each.setError());
  return { element, read, setError, clearErrors, adviseOn };
}

/** Puts a recipe's values in their controls, and gives the rest. */
function fillIn(fields, recipe, prefix = "") {
  const rest = {};
  for (const [key, value] of Object.entries(recipe)) {
    const place = fields.get(prefix + key);
    if (value == null || place?.kind.write(place.control, value)) continue;
    const left = isObject(value) ? fillIn(fields, value, `${prefix}${key}.`) : value;
    if (!isObject(left) || Object.keys(left).length) rest[key] = left;
  }
  return rest;
}

function parseObject(text) {
  const value = JSON.parse(text.trim() || "{}");
  if (!isObject(value)) throw new Error("Write one JSON object, in braces.");
  return value;
}

function blaming(path, read) {
  try {
    return read();
  } catch (error) {
    throw Object.assign(error, { field: `recipe.${path}` });
  }
}
