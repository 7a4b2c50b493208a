// The samples that changed most, the source's answer beside the file's.
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { card } from "../lib/widgets.js";

function panel(title, { image, caption }) {
  const alt = `${title}: ${caption || "its output"}`;
  const picture = h("img", { src: `data:image/webp;base64,${image}`, alt });
  return h("figure", picture, h("figcaption", h("b", title), h("span.hint", caption)));
}

export function picturesCard({ pictures = [], checked_on: checked }) {
  const pair = (picture) =>
    h(
      "li",
      h("p.hint", h("bdi", picture.output), `, sample ${count(picture.sample)}`),
      h("div.pair", panel("Source", picture.source), panel("Quantized", picture.quantized)),
    );
  const hint = `The worst of the ${count(checked.samples + checked.calibration_samples)} that were checked.`;
  return (
    pictures.length > 0 &&
    card("Samples that changed most", hint, h("ul.pictures", pictures.map(pair)))
  );
}
