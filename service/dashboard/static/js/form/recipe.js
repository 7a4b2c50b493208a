// The recipe as a form. The JSON box takes the fields that have no control. One that has a control
// shows there as it is typed, and leaves the JSON when the control changes: they never disagree.
import { isObject, merge, nest, omit } from "../app/recipes.js";
import { h } from "../lib/dom.js";
import { select } from "../lib/widgets.js";
import { CONTROLS } from "./controls.js";
import { field } from "./field.js";
import { setText, textOf } from "./kinds.js";

const SCALING = ["preprocess.scale", "preprocess.mean", "preprocess.std"];
// A label, and the text for the three controls of SCALING.
const PRESETS = {
  none: ["None: the data is ready for the model", "", "", ""],
  raw: ["Raw values, as they are", "1", "0", "1"],
  unit: ["Pixels to 0…1", "1/255", "0", "1"],
  signed: ["Pixels to −1…1", "1/127.5", "1", "1"],
  imagenet: ["ImageNet mean and deviation", "1/255", "0.485, 0.456, 0.406", "0.229, 0.224, 0.225"],
  custom: ["Custom"],
};
const FORMULA = "Each value becomes (x × scale − mean) / deviation.";
const GOAL = "Optional. The smallest file that reaches a quality, or the best one under a size.";

export function recipeForm() {
  const fields = new Map(
    Object.entries(CONTROLS).map(([path, [label, kind, hint]]) => [
      path,
      { kind, ...field(label, kind.make(), hint) },
    ]),
  );
  const presets = Object.entries(PRESETS).map(([key, [label]]) => [key, label]);
  const preset = field("Preprocessing", select({}, presets));
  const more = field("Other fields, as JSON", h("textarea", { rows: 4, spellcheck: "false" }), [
    "Such as ",
    h("code", '{"overrides": [{"op": "SOFTMAX", "scheme": "float32"}]}'),
  ]);
  const places = new Map([...fields, ["preprocess", preset], ["", more]]);

  const row = (...paths) =>
    h(
      "div.fields",
      paths.map((path) => fields.get(path).element),
    );
  const scaling = row(...SCALING);
  const advanced = h("details", h("summary", "Advanced"), more.element);
  const element = h(
    "div.recipe",
    h(
      "div.stack",
      row("scheme", "effort", "target"),
      row("weights.num_bits", "activations.num_bits", "weights.block_size"),
      row("runtime", "weights.narrow_range", "weights.per_axis"),
    ),
    h(
      "div.stack",
      h("h3", "Inputs and outputs"),
      row("io", "layout", "split_outputs"),
      preset.element,
      scaling,
      fields.get("judge").element,
    ),
    h(
      "div.stack",
      h("div", h("h3", "Goal"), h("p.hint", GOAL)),
      row(...[...fields.keys()].filter((path) => path.startsWith("goal."))),
    ),
    advanced,
  );

  /** The controls' texts for the fields that a recipe names. */
  const textsFor = (recipe) =>
    [...fields].flatMap(([path, { kind }]) => {
      const value = valueAt(recipe, path);
      return value === undefined ? [] : [[path, naming(path, () => kind.print(value))]];
    });
  const uncontrolled = (recipe) => [...fields.keys()].reduce(omit, recipe);
  const setJson = (recipe) =>
    (more.control.value = Object.keys(recipe).length ? JSON.stringify(recipe, null, 2) : "");

  function showInControls(recipe) {
    for (const [path, text] of textsFor(recipe)) setText(fields.get(path).control, text);
    if ("preprocess" in recipe) preset.control.value = recipe.preprocess ? "custom" : "none";
  }

  /** JSON that cannot be used changes nothing, and `read` says what is wrong with it. */
  function withJson(action) {
    try {
      action(parseObject(more.control.value));
    } catch {}
  }

  const dropFromJson = (path) =>
    withJson((json) => valueAt(json, path) === undefined || setJson(omit(json, path)));

  for (const [path, { control }] of fields) {
    control.addEventListener("input", () => {
      dropFromJson(path);
      if (SCALING.includes(path)) preset.control.value = "custom";
    });
  }
  more.control.addEventListener("input", () => withJson(showInControls));
  preset.control.addEventListener("input", () => {
    const [, ...texts] = PRESETS[preset.control.value];
    texts.forEach((text, index) => {
      setText(fields.get(SCALING[index]).control, text);
      dropFromJson(SCALING[index]);
    });
    if (preset.control.value === "none") dropFromJson("preprocess");
  });

  /** Gives the recipe, and the `{ place, message }` of each control that holds no valid value. */
  function read() {
    const problems = [];
    function guarded(place, parse) {
      try {
        return parse();
      } catch ({ message }) {
        problems.push({ place, message });
      }
    }
    let recipe = preset.control.value === "none" ? {} : { preprocess: {} };
    for (const [path, place] of fields) {
      const value = guarded(place, () => place.kind.parse(textOf(place.control)));
      if (value !== undefined) recipe = merge(recipe, nest(path, value));
    }
    const rest = guarded(more, () => {
      const json = parseObject(more.control.value);
      textsFor(json);
      return uncontrolled(json);
    });
    return { recipe: merge(rest ?? {}, recipe), problems };
  }

  /** Where to show the service's complaint about a dotted path. */
  function placeOf(path) {
    const within = (key) =>
      key.startsWith(`${path}.`) || path.startsWith(`${key}[`) || path.startsWith(`${key}.`);
    return places.get(path) ?? places.get([...fields.keys()].find(within)) ?? more;
  }

  function adviseOn(model, dataset) {
    const takesFloats = model?.inputs?.every((port) => port.type.startsWith("float"));
    const samples = dataset?.arrays?.filter((array) => !["y", "labels"].includes(array.name));
    const isRaw = takesFloats && samples?.length && samples.every((a) => a.type.includes("int"));
    const need = "The data holds integers and the model takes floats: choose how to scale them.";
    fields.get("judge").control.outputs = [...new Set(model?.outputs?.map((port) => port.name))];
    scaling.hidden = preset.control.value === "none";
    preset.setHint(scaling.hidden ? isRaw && h("span.advice", need) : FORMULA);
  }

  /** The form as it stands, valid or not. */
  const save = () => [...places].map(([path, { control }]) => [path, textOf(control)]);

  function restore(texts) {
    for (const [path, text] of texts) places.has(path) && setText(places.get(path).control, text);
    advanced.open = Boolean(more.control.value);
  }

  function fillIn(recipe) {
    showInControls(recipe);
    setJson(uncontrolled(recipe));
    advanced.open = Boolean(more.control.value);
  }

  return { element, places: [...places.values()], read, placeOf, adviseOn, save, restore, fillIn };
}

/** A section that is null makes its fields null. */
function valueAt(recipe, path) {
  const [key, inner] = path.split(".");
  const value = recipe[key];
  if (!inner || value == null) return value;
  if (!isObject(value)) throw new Error(`${key}: write an object, in braces.`);
  return value[inner];
}

function parseObject(text) {
  let value;
  try {
    value = JSON.parse(text.trim() || "{}");
  } catch ({ message }) {
    throw new Error(`This is not valid JSON: ${message}`);
  }
  if (!isObject(value)) throw new Error("Write one JSON object, in braces.");
  return value;
}

function naming(path, action) {
  try {
    return action();
  } catch ({ message }) {
    throw new Error(`${path}: ${message}`);
  }
}
