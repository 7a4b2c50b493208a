// A searchable list of tensors beside the charts of the chosen one.
import { fill, h } from "../lib/dom.js";
import { extent, range, real, shape } from "../lib/format.js";
import { card, facts, paged, select } from "../lib/widgets.js";
import { histogramFigure, scalesFigure } from "./tensor-charts.js";

const PAGE_SIZE = 10;
const KINDS = [
  ["", "All"],
  ["activation", "Activations"],
  ["weight", "Weights"],
];

const typeOf = (tensor) => tensor.type ?? tensor.grid?.type ?? "float";
const folded = (text) => text.normalize("NFKC").toLowerCase();

/** Gives the card, and `link(name)`: a button that opens a tensor in it. */
export function tensorBrowser(tensors, showName, initial, onTensor) {
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
  const [list, detail] = [h("div"), h("div.tensor")];
  const label = "Find a tensor";
  const search = h("input", { type: "search", placeholder: label, "aria-label": label });
  const kind = select({ "aria-label": "Kind of tensor" }, KINDS);
  const element = card(
    "Tensors",
    "The values that each took in the float model, and how the file stores it.",
    h("div.browser", h("div", h("div.filters", { oninput: drawList }, search, kind), list), detail),
  );
  let chosen = byName.get(initial) ?? tensors[0];

  function drawList() {
    const words = folded(search.value.trim());
    const matches = tensors.filter(
      (tensor) => tensor.kind.startsWith(kind.value) && folded(tensor.name).includes(words),
    );
    const draw = (shown) => h("ul.choices", shown.map(choice));
    const start = Math.max(matches.indexOf(chosen), 0);
    const none = h("p.hint", "No tensor has that name.");
    fill(list, matches.length ? paged(matches, PAGE_SIZE, draw, start) : none);
  }

  function choice(tensor) {
    function onclick({ currentTarget }) {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      currentTarget.setAttribute("aria-current", "true");
      choose(tensor);
    }
    const type = h("span.hint", typeOf(tensor));
    const current = tensor === chosen;
    return h("li", h("button", { onclick, "aria-current": current }, showName(tensor.name), type));
  }

  function choose(tensor) {
    chosen = tensor;
    fill(detail, describe(tensor));
    onTensor?.(tensor.name);
  }

  function reveal(tensor) {
    search.value = kind.value = "";
    choose(tensor);
    drawList();
    element.scrollIntoView();
    list.querySelector("[aria-current]").focus({ preventScroll: true });
  }

  const link = (text) =>
    byName.has(text)
      ? h("button.link", { onclick: () => reveal(byName.get(text)) }, showName(text))
      : showName(text);

  drawList();
  if (chosen) fill(detail, describe(chosen));
  if (byName.has(initial)) requestAnimationFrame(() => element.scrollIntoView());
  return { element, link };
}

export const scaleRange = (grid) =>
  range(...(grid.scales.length ? extent(grid.scales) : [grid.min_scale, grid.max_scale]));

function granularity({ axis, block_size: block }) {
  if (block) return `in blocks of ${block}`;
  return axis == null ? "per tensor" : `per axis ${axis}`;
}

function describe(tensor) {
  const { grid, histogram, equalized } = tensor;
  const bits = grid && `, ${grid.num_bits} bits, ${granularity(grid)}`;
  const flat = tensor.min === tensor.max;
  return [
    h("h3", h("bdi", tensor.name)),
    facts([
      [tensor.kind === "weight" ? "Weight" : "Activation", shape(tensor.shape)],
      tensor.subgraph > 0 && ["Subgraph", tensor.subgraph],
      ["Seen", range(tensor.min, tensor.max)],
      equalized && ["Rescaled in the file to", range(...equalized)],
      ["Stored as", [typeOf(tensor), bits]],
      grid && ["Scale", scaleRange(grid)],
      grid && ["Zero point", range(...extent(grid.zero_points))],
    ]),
    // The grid of an equalized tensor is in other units than the source's values.
    histogram?.high > histogram?.low
      ? histogramFigure(histogram, equalized ? null : grid)
      : h("p.hint", flat ? `Every value is ${real(tensor.min)}.` : "No histogram was kept."),
    grid?.scales.length > 1 && scalesFigure(grid.scales),
  ];
}
