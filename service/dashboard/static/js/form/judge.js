// The control for the recipe's `judge`: a list for each output of the chosen model.
import { isObject } from "../app/recipes.js";
import { fill, h } from "../lib/dom.js";
import { name, select } from "../lib/widgets.js";
import { KINDS } from "../result/outputs.js";

const MAX_OUTPUTS = 12; // A language model has two for each layer. The JSON box can name any.

/** An element whose `value` is the field as JSON, and whose `outputs` are the names to offer. */
function make() {
  const element = h("div.fields", { role: "group" });
  let [chosen, outputs] = [new Map(), []];
  function row(output) {
    const kind = chosen.get(output) ?? "";
    const kinds = new Map([
      ["", "Tell from the model"],
      [kind, kind || "Tell from the model"],
      ...Object.entries(KINDS),
    ]);
    const oninput = ({ target: { value } }) =>
      value ? chosen.set(output, value) : chosen.delete(output);
    return h("label.output", name(output), select({ oninput }, [...kinds], kind));
  }
  function draw() {
    const names = new Set([...outputs.slice(0, MAX_OUTPUTS), ...chosen.keys()]);
    fill(element, names.size ? [...names].map(row) : h("p.hint", "The model's outputs show here."));
  }
  draw();
  return Object.defineProperties(element, {
    value: {
      get: () => (chosen.size ? JSON.stringify(Object.fromEntries(chosen)) : ""),
      set(text) {
        chosen = new Map(Object.entries(JSON.parse(text || "{}")));
        draw();
      },
    },
    outputs: {
      set(names) {
        if (JSON.stringify(names) === JSON.stringify(outputs)) return;
        outputs = names;
        draw();
      },
    },
  });
}

export const JUDGE = {
  make,
  parse: (text) => (text ? JSON.parse(text) : undefined),
  print(value) {
    if (value != null && !isObject(value)) throw new Error("Write an object, in braces.");
    return value ? JSON.stringify(value) : "";
  },
};
