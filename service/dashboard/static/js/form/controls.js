// The recipe's controls, a row for each field. A control at its default leaves its field out.
import { JUDGE } from "./judge.js";
import { choice, number, numbers, size, toggle } from "./kinds.js";

const asThemselves = (...values) => values.map((value) => [value, String(value)]);

const bits = (most) =>
  choice(
    [null, "As the scheme says"],
    ...Array.from({ length: most - 1 }, (_, i) => [most - i, `${most - i} bits`]),
  );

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
  ["litert-gpu", "LiteRT on a GPU"],
  ["tflite-micro", "TFLite Micro"],
  ["ethos-u55", "Ethos-U55"],
  ["ethos-u85", "Ethos-U85"],
);
const RUNTIME = choice(
  [null, "Auto"],
  ...["2.14", "2.16"].map((release) => [release, `TensorFlow Lite ${release}`]),
  ...["1.2", "1.4", "2.1", "2.2", "2.3", "2.4"].map((release) => [
    `litert-${release}`,
    `LiteRT ${release}`,
  ]),
);
const LAYOUT = choice(["source", "As in the source"], ["channels-last", "Channels last (NHWC)"]);
const EFFORT = choice(["balanced", "Balanced"], ["fast", "Fast"], ["max", "Max: minutes"]);
const IO = choice(["auto", "Auto"], ...asThemselves("float32", "int8", "uint8", "int16"));
const BLOCK = choice([null, "No blocks"], ...asThemselves(32, 64, 128, 256));

/** Dotted path -> label, kind and hint. */
export const CONTROLS = {
  scheme: ["Scheme", SCHEME],
  target: ["Target", TARGET],
  effort: ["Effort", EFFORT],
  runtime: ["Oldest runtime", RUNTIME, "The file must load on this release."],
  layout: ["Layout of images", LAYOUT],
  split_outputs: ["Split outputs", toggle(false), "One for each unlike part."],
  judge: ["What each output is", JUDGE, "The fit and the verdict follow it."],
  io: ["Input and output type", IO],
  "weights.num_bits": ["Weight bits", bits(8)],
  "activations.num_bits": ["Activation bits", bits(16)],
  "weights.block_size": ["Block size", BLOCK, "Weights that share a scale."],
  "weights.narrow_range": ["Narrow range", toggle(true), "Skip the lowest weight code."],
  "weights.per_axis": ["Per-axis scales", toggle(true), "One per weight channel."],
  "goal.min_sqnr_db": ["Minimum SQNR (dB)", number("30")],
  "goal.min_agreement": ["Minimum agreement", number("0.98")],
  "goal.max_accuracy_drop": ["Maximum accuracy drop", number("0.01"), "It needs labels."],
  "goal.max_bytes": ["Maximum size", size()],
  "preprocess.scale": ["Scale", numbers("1")],
  "preprocess.mean": ["Mean", numbers("0")],
  "preprocess.std": ["Standard deviation", numbers("1")],
};
