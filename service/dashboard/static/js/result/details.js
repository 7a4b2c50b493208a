// The tables that firmware and training code need, and how the file was made.
import { h } from "../lib/dom.js";
import {
  bytes,
  decibels,
  duration,
  extent,
  milliseconds,
  percent,
  range,
  real,
  shape,
} from "../lib/format.js";
import { describeStage } from "../lib/stages.js";
import { badge, card, codeBlock, facts, name, pagedTable } from "../lib/widgets.js";
import { scaleRange } from "./tensors.js";

const OUTCOMES = {
  kept: ["good", "Kept"],
  moved: ["warn", "Moved"],
  float: ["plain", "Float"],
};

const ESTIMATES = {
  sqnr_db: "SQNR there (dB)",
  loss: "Points lost there",
  samples: "Samples run there",
};

export function fakeQuantCard(nodes, showName, tensorLink) {
  const columns = [
    ["Node", (node) => showName(node.name), "grow"],
    ["Tensor", (node) => (node.tensor ? tensorLink(node.tensor) : "–"), "grow"],
    ["Kind", (node) => node.kind],
    ["Bits", (node) => node.num_bits, "number"],
    ["Narrow", (node) => (node.narrow_range ? "yes" : "no")],
    ["Axis", (node) => node.axis ?? "–", "number"],
    ["Stored as", (node) => node.grid?.type ?? "float"],
    ["Scale", ({ grid }) => (grid ? scaleRange(grid) : "–"), "number"],
    ["Zero point", ({ grid }) => (grid ? range(...extent(grid.zero_points)) : "–"), "number"],
    ["Grid", (node) => badge(...OUTCOMES[node.status])],
  ];
  return card(
    "Fake-quant nodes",
    "The grids that the model was trained with. The type, scale and zero point are the file's.",
    pagedTable("Fake-quant nodes", columns, nodes),
  );
}

export function portsCard({ inputs, outputs }) {
  const several = new Set(inputs.map((port) => port.signature)).size > 1;
  const columns = [
    ["End", (port) => (inputs.includes(port) ? "Input" : "Output")],
    ["Name", (port) => [name(port.name), several && h("span.hint", name(port.signature))], "grow"],
    ["Type", (port) => port.type],
    ["Shape", (port) => shape(port.shape)],
    // Nine digits give back the very float32.
    ["Scale", (port) => (port.scale ? Number(port.scale.toPrecision(9)) : "–"), "number"],
    ["Zero point", (port) => port.zero_point ?? "–", "number"],
    ["SQNR", (port) => decibels(port.sqnr_db), "number"],
    ["Agreement", (port) => percent(port.agreement), "number"],
  ];
  return card(
    "Inputs and outputs",
    "For an integer type, real value = scale × (code − zero point).",
    pagedTable("Inputs and outputs", columns, [...inputs, ...outputs]),
  );
}

export function runCard({
  recipe,
  target,
  min_runtime: oldest,
  latency,
  stage_seconds: stages,
  versions,
}) {
  const group = (title, pairs) => pairs.some(Boolean) && h("div", h("h3", title), facts(pairs));
  const { signatures = [] } = latency;
  const latencyOf = (each) => [
    name(each.signature),
    `${milliseconds(each.quantized_ms)}, from ${milliseconds(each.float_ms)}`,
  ];
  const listed = (object, format) => Object.entries(object).map(([k, v]) => [k, format(v)]);
  return card(
    "How it was made",
    "With the same model and data, this recipe makes the same file.",
    h(
      "div.halves",
      codeBlock(
        "Resolved recipe",
        JSON.stringify(recipe, (_, value) => value ?? undefined, 2),
      ),
      h(
        "div.stack",
        group("On the target", [
          oldest && ["Oldest runtime", oldest],
          target.tool && ["Checked with", target.tool],
          target.arena_bytes && ["Arena", bytes(target.arena_bytes)],
          target.flash_bytes && ["Flash", bytes(target.flash_bytes)],
          target.max_step_difference != null && ["Steps from LiteRT", target.max_step_difference],
          target.cpu_ops.length && ["Left on the CPU", target.cpu_ops.join(", ")],
          ...listed(target.estimates, real).map(([key, value]) => [
            ESTIMATES[key] ?? key.replaceAll("_", " "),
            value,
          ]),
        ]),
        signatures.length > 1 && group("Latency by signature", signatures.map(latencyOf)),
        group("Ops that XNNPACK does not run", listed(latency.off_xnnpack, String)),
        group(
          "Time by stage",
          listed(stages, duration).map(([stage, time]) => [describeStage(stage, stage), time]),
        ),
        group("Versions", listed(versions, String)),
      ),
    ),
  );
}
