// The kinds of control. Each has `make()`, and turns the control's text into a recipe's value with
// `parse` and back with `print`. At its default a control parses to undefined. Both may throw.
import { h } from "../lib/dom.js";
import { select } from "../lib/widgets.js";

const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const BYTES = { "": 1, b: 1, kb: 1e3, mb: 1e6, gb: 1e9, kib: 2 ** 10, mib: 2 ** 20, gib: 2 ** 30 };

export const textOf = (control) => (control.type === "checkbox" ? control.checked : control.value);

/** A list grows to show a value that it lacks, such as one from the JSON. */
export function setText(control, text) {
  if (control.type === "checkbox") return (control.checked = text);
  control.querySelector(":scope > option.extra")?.remove();
  if (control.options && ![...control.options].some((option) => option.value === text)) {
    control.append(h("option.extra", { value: text }, text));
  }
  control.value = text;
}

/** The options are pairs of a value and its label. The first is the default. */
export function choice(...options) {
  const print = (value) => (value == null || value === options[0][0] ? "" : JSON.stringify(value));
  return {
    make: () =>
      select(
        {},
        options.map(([value, label]) => [print(value), label]),
      ),
    parse: (text) => (text ? JSON.parse(text) : undefined),
    print,
  };
}

export const toggle = (standard) => ({
  make: () => h("input", { type: "checkbox", checked: standard }),
  parse: (checked) => (checked === standard ? undefined : checked),
  print(value) {
    if (typeof (value ?? standard) !== "boolean") throw new Error("Write true or false.");
    return value ?? standard;
  },
});

const typed = (placeholder, parse) => ({
  make: () => h("input", { placeholder, autocomplete: "off" }),
  parse: (text) => (text.trim() ? parse(text.trim()) : undefined),
  print: (value) =>
    [value ?? []]
      .flat()
      .map((each) => JSON.stringify(each))
      .join(", "),
});

function parseNumber(text, example = "0.5 or 1/255") {
  const parts = text.split("/").map((part) => part.trim());
  const value = parts[0] / (parts[1] ?? 1);
  if (parts.length <= 2 && parts.every((part) => NUMBER.test(part)) && Number.isFinite(value)) {
    return value;
  }
  throw new Error(`"${text.trim()}" is not a number. Write it like ${example}.`);
}

export const number = (example) => typed(`e.g. ${example}`, (text) => parseNumber(text, example));

export const numbers = (placeholder) =>
  typed(placeholder, (text) => {
    // A bare comma might be a decimal comma, unless each number has its point already.
    const hasPoints = text.split(",").every((part) => part.includes("."));
    const values = text
      .split(hasPoints ? "," : ", ")
      .map((part) => parseNumber(part, "0.5, 1/255 or, for each channel, 1, 2, 3"));
    return values.length > 1 ? values : values[0];
  });

export const size = () =>
  typed("e.g. 250 kB", (text) => {
    const [, amount, unit] = text.match(/^(.*?)\s*([kmg]i?b|b|)$/is);
    return Math.round(parseNumber(amount, "250000 or 250 kB") * BYTES[unit.toLowerCase()]);
  });
