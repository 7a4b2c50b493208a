// What sets jobs apart: their recipes, field by field, and their files.
import { h } from "../lib/dom.js";
import { name } from "../lib/widgets.js";
import { isObject } from "./recipes.js";

const FILES = { model: "model", dataset: "data", eval_dataset: "evaluation data" };
const SHOWN_CHIPS = 8;

const flatten = (section, prefix = "") =>
  Object.entries(section).flatMap(([key, value]) =>
    isObject(value) && Object.keys(value).length
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]],
  );

function describeOverride({ match, op, scheme, num_bits: bits, ...rest }) {
  const layers = [op, match].filter(Boolean).join(" ");
  const how = [scheme, bits && `${bits} bits`, ...flatten(rest).map((pair) => pair.join(" "))];
  return `${layers} → ${how.filter(Boolean).join(", ")}`;
}

/** Settings of `{ label, text }` by identity. Two files may share a name, and still differ. */
function settingsOf(job) {
  const { overrides = [], ...recipe } = job.recipe;
  const files = Object.entries(FILES).filter(([role]) => job[`${role}_id`]);
  const rows = [
    ...flatten(recipe),
    ...overrides.map((override) => ["override", describeOverride(override)]),
    ...files.map(([role, label]) => [label, job[`${role}_name`], job[`${role}_id`]]),
  ];
  return new Map(rows.map(([label, text, id]) => [`${label} ${id ?? text}`, { label, text, id }]));
}

/** For each job, its settings that not all the others share. */
export function differences(jobs) {
  const all = jobs.map(settingsOf);
  const own = all.map((settings) =>
    [...settings].filter(([key]) => all.some((other) => !other.has(key))).map(([, row]) => row),
  );
  const namesakes = Map.groupBy(own.flat(), (row) => row.text);
  const isAmbiguous = ({ id, text }) => id && namesakes.get(text).some((row) => row.id !== id);
  const told = (row) => (isAmbiguous(row) ? { ...row, text: withId(row.text, row.id) } : row);
  return new Map(jobs.map((job, index) => [job, own[index].map(told)]));
}

/** An id ends in its random part. */
export const withId = (text, id) => `${text} (…${id.slice(-6)})`;

export function chips(settings) {
  if (!settings.length) return h("span.hint", "defaults");
  const chip = ({ label, text }) => h("li", h("span.hint", label), name(text));
  const list = (some) => h("ul.chips", some.map(chip));
  const rest = settings.slice(SHOWN_CHIPS);
  return [
    list(settings.slice(0, SHOWN_CHIPS)),
    rest.length > 0 && h("details", h("summary.hint", `${rest.length} more`), list(rest)),
  ];
}
