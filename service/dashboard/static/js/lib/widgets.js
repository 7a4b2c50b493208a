// The pieces that every page is made of.
import { fill, h, icon, uniqueId } from "./dom.js";
import { count } from "./format.js";

export const badge = (tone, label) => h(`span.badge.${tone}`, label);

/** A name from a file or a model: whole, and unable to reorder the text around it. */
export const name = (text) => h("bdi.name", text);

export function card(title, hint, ...body) {
  const id = uniqueId();
  const head = h("header", h("h2", { id }, title), hint && h("p.hint", hint));
  return h("section.card", { "aria-labelledby": id }, head, body);
}

export const tile = (label, value, note) =>
  h("div.tile", h("dt", label), h("dd.figure", value), h("dd.hint", note));

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );

export const notice = (tone, title, ...body) =>
  h(`div.notice.${tone}`, icon(tone), h("div", h("p.title", title), body));

export function select(attributes, options, value) {
  const choices = options.map(([key, label]) => h("option", { value: key }, label));
  const element = h("select", attributes, choices);
  if (value != null) element.value = value;
  return element;
}

export function codeBlock(label, text) {
  const block = h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);
  const button = h("button.small", { type: "button", "aria-label": `Copy ${label}` }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from pages that came over plain HTTP.
      getSelection().selectAllChildren(block);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return h("div.code", h("div.code-head", h("span", label), button), block);
}

/**
 * A column is `[heading, cell(row), classes, order]`. The classes are "number", "grow", or "minor"
 * to drop on a phone. The order is the `aria-sort` of the column that the rows are sorted by.
 */
export function table(label, columns, rows) {
  const head = columns.map(([heading, , kind, order]) =>
    h("th", { scope: "col", class: kind, "aria-sort": order }, heading),
  );
  const line = (row) =>
    h(
      "tr",
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))),
    );
  return h(
    "div.scroll",
    { tabindex: 0, role: "group", "aria-label": label },
    h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))),
  );
}

/** Draws one page of rows at a time, so that thousands cost no more than a few. */
export function paged(rows, size, draw, firstShown = 0) {
  const body = h("div");
  const position = h("span.hint", { "aria-live": "polite" });
  const back = h("button.small", { type: "button", onclick: () => turn(-size) }, "Previous");
  const forward = h("button.small", { type: "button", onclick: () => turn(size) }, "Next");
  let start = firstShown - (firstShown % size);
  function turn(step) {
    start += step;
    const end = Math.min(start + size, rows.length);
    fill(body, draw(rows.slice(start, end)));
    position.textContent = `${count(start + 1)}–${count(end)} of ${count(rows.length)}`;
    back.disabled = start === 0;
    forward.disabled = end === rows.length;
    if (step && (back.disabled || forward.disabled)) (back.disabled ? forward : back).focus();
  }
  turn(0);
  return h("div", body, rows.length > size && h("div.pager", position, back, forward));
}

export const pagedTable = (label, columns, rows, size = 10) =>
  paged(rows, size, (shown) => table(label, columns, shown));
