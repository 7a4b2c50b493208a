// Headings, and what the pages show while they wait, are empty, or meet an error.
import { fill, h, icon, uniqueId } from "../lib/dom.js";
import { notice } from "../lib/widgets.js";

export const pageHead = (title, hint, ...actions) =>
  h("div.page-head", h("div", h("h1", title), h("p.hint", hint)), h("div.row", actions));

export const loading = () =>
  h("div.loading", { role: "status" }, h("span.spinner"), h("span.hint", "Loading"));

export const emptyState = (symbol, heading, text, action) =>
  h("div.empty", h("span.halo", icon(symbol)), heading, h("p.hint", text), action);

/** Keeps the address in step with the page, without opening it anew. */
export const remember = (hash) => history.replaceState(null, "", hash);

/** A click handler that runs once at a time, and whose error shows as a toast. */
export function attempt(action) {
  let running = false;
  return async (...values) => {
    if (running) return;
    running = true;
    const toast = fill(document.getElementById("toast"));
    try {
      await action(...values);
    } catch (error) {
      const dismiss = h("button.small", { onclick: () => fill(toast) }, "Dismiss");
      fill(toast, h("div.card", notice("bad", error.message), dismiss));
    }
    running = false;
  };
}

/** Resolves to whether the user agrees to delete something. */
export function confirmDeletion(title, ...consequence) {
  const id = uniqueId();
  const button = (kind, label) => h(kind, { onclick: () => dialog.close(label) }, label);
  const buttons = h("div.row", button("button", "Keep"), button("button.danger", "Delete"));
  const body = h("div.card", h("h2", { id }, title), h("p.hint", consequence), buttons);
  const dialog = document.body.appendChild(h("dialog", { "aria-labelledby": id }, body));
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "Delete");
    });
  });
}

export const iconButton = (symbol, label, attributes) =>
  h(
    attributes.href ? "a.button.quiet" : "button.quiet",
    { "aria-label": label, title: label, ...attributes },
    icon(symbol),
  );

/** Links to the newest page of a list and to the next one. `link(cursor)` gives an address. */
export const cursorPager = (cursor, next, link) =>
  (cursor || next) &&
  h(
    "div.pager",
    cursor && h("a.button.small", { href: link() }, "Newest"),
    next && h("a.button.small", { href: link(next) }, "Older"),
  );
