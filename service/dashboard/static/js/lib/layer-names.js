// Converters name a layer by its whole path, so a model's names begin alike and differ late.
import { h } from "./dom.js";

/** A fused op is named after all its parts, joined by ";". PyTorch adds each class's module. */
const brief = (name) =>
  name.replace(/;.*[^\d;].*/s, "").replace(/(?<=^|\/)(?:[a-z_]\w*\.)+(?=[A-Z])/g, "");

/**
 * Gives `show(name)`: on one line, the part of a name that tells it from those of the other rows.
 * A row's `label` is the engine's own short name, which its findings use.
 */
export function layerNames(rows) {
  const labels = new Map(rows.filter((row) => row.label).map((row) => [row.name, row.label]));
  const alike = Map.groupBy(new Set(rows.map((row) => row.name)), brief);
  const short = (name) =>
    labels.get(name) ?? (alike.get(brief(name))?.length > 1 ? name : brief(name) || name);
  // Where there is no room, the style sheet cuts the start.
  return (name) => h("span.layer-name", { title: name }, h("bdi", short(name)));
}
