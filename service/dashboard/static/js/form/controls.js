// The recipe's controls, a row for each field. A control at its default leaves its field out.
import { h } from "../lib/dom.js";
import { select } from "../lib/widgets.js";

// A kind has `make()`, `read(control)`, and `write(control, value)`, which says if the value fits.

/** The first option is the default. */
const choice = (...options) => ({
  make: () =>
    select(
      {},
      options.map(([, label], index) => [index, label]),
    ),
  read: (control) => (control.selectedIndex ? options[control.selectedIndex][0] : undefined),
  write(control, value) {
    const index = options.findIndex(([option]) => option === value);
    control.selectedIndex = Math.max(index, 0);
    return index >= 0;
  },
});

const bits = (most) =>
  choice(
    [null, "As the scheme says"],
    ...Array.from({ length: most - 1 }, (_, i) => [most - i, `${most - i} bits`]),
  );

const toggle = (standard) => ({
  make: () => h("input", { type: "checkbox", checked: standard }),
  read: (control) => (control.checked === standard ? undefined : control.checked),
  write(control, value) {
    control.checked = value;
    return true;
  },
});

function parseNumber(text) {
  const [top, bottom = "1", ...rest] = text.split("/");
  const value = Number(top) / Number(bottom);
  if (top.trim() && !rest.length && Number.isFinite(value)) return value;
  throw new Error(`"${text.trim()}" is not a number. Write it like 0.5 or 1/255.`);
}

const numbers = (placeholder, mayBeList) => ({
  make: () => h("input", { placeholder, autocomplete: "off" }),
  read({ value }) {
    if (!value.trim()) return undefined;
    // A comma with no space after it might be a decimal comma, so it divides nothing.
    const values = (mayBeList ? value.split(", ") : [value]).map(parseNumber);
    return values.length > 1 ? values : values[0];
  },
  write(control, value) {
    control.value = [value].flat().join(", ");
    return true;
  },
});

const SCHEME = choice(
  ["auto", "Auto (recommended)"],
  ["w8a8", "w8a8: all 8-bit integers"],
  ["w8a16", "w8a16: 16-bit activations"],
  ["w4a8", "w4a8: 4-bit weights"],
  ["dynamic", "Dynamic: needs no data"],
  ["weight-only", "Weight-only"],
  ["float16", "Float16"],
);
const TARGET = choice(
  ["litert", "LiteRT"],
  ["tflite-micro", "TFLite Micro"],
  ["ethos-u55", "Ethos-U55"],
  ["ethos-u85", "Ethos-U85"],
);
const EFFORT = choice(["balanced", "Balanced"], ["fast", "Fast"], ["max", "Max: minutes"]);
const IO = choice(["auto", "Auto"], ...["float32", "int8", "uint8", "int16"].map((t) => [t, t]));

/** Dotted path -> label, kind and hint. */
export const CONTROLS = {
  scheme: ["Scheme", SCHEME],
  target: ["Target", TARGET],
  effort: ["Effort", EFFORT],
  "weights.num_bits": ["Weight bits", bits(8)],
  "activations.num_bits": ["Activation bits", bits(16)],
  io: ["Input and output type", IO],
  "weights.narrow_range": ["Narrow range", toggle(true), "Skip the lowest weight code."],
  "weights.per_axis": ["Per-axis scales", toggle(true), "One per weight channel."],
  "goal.min_sqnr_db": ["Minimum SQNR (dB)", numbers("e.g. 30")],
  "goal.min_agreement": ["Minimum agreement", numbers("e.g. 0.98")],
  "goal.max_bytes": ["Maximum size (bytes)", numbers("e.g. 250000")],
  "preprocess.scale": ["Scale", numbers("1", true)],
  "preprocess.mean": ["Mean", numbers("0", true)],
  "preprocess.std": ["Standard deviation", numbers("1", true)],
};
