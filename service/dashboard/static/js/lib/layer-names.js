// Converters name a layer by its whole path, so a model's names begin alike and differ late.
import { h } from "./dom.js";

/** A fused op is named after all its parts, joined by ";". PyTorch adds each class's module. */
const brief = (name) =>
  name.replace(/;.*[^\d;].*/s, "").replace(/(?<=^|\/)(?:[a-z_]\w*\.)+(?=[A-Z])/g, "");

/** Gives `show(name)`: on one line, the part of a name that tells it from the others. */
export function layerNames(names) {
  const alike = Map.groupBy(new Set(names), brief);
  const short = (name) => (alike.get(brief(name))?.length > 1 ? name : brief(name) || name);
  // Where there is no room, the style sheet cuts the start.
  return (name) => h("span.layer-name", { title: name }, h("bdi", short(name)));
}
