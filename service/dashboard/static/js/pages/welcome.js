// What a project with no jobs shows.
import { emptyState } from "../app/states.js";
import { h } from "../lib/dom.js";

const STEPS = [
  ["Upload", "An ONNX, Keras, SavedModel or .tflite model, and a few hundred samples."],
  ["Quantize", "The defaults suit most models. Pick a device or a goal if you have one."],
  ["Check", "Each file is run beside its source, so you see what it lost, and where."],
];

export const welcome = () =>
  h(
    "div.card.welcome",
    emptyState(
      "chart",
      h("h1", "Make your first integer model"),
      ["No model at hand? ", h("code", "fewbits example DIR"), " writes one, with data."],
      h("a.button.primary", { href: "#/new" }, "Start a job"),
    ),
    h(
      "ol",
      STEPS.map(([title, text]) => h("li", h("h2", title), h("p.hint", text))),
    ),
  );
