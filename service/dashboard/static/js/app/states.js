// Headings, and what the pages show while they wait, are empty, or meet an error.
import { fill, h, icon } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { notice } from "../lib/widgets.js";
import { poller, visitSignal } from "./visit.js";

const TOAST_MS = 12_000;
export const POLL_MS = { busy: 700, idle: 3000, typing: 150 };

export const pageHead = (title, hint, ...actions) =>
  h("div.page-head", h("div", h("h1", title), h("p.hint", hint)), h("div.row", actions));

/** What the operator's limit on age means for the things on a page, if there is one. */
export const describeRetention = ({ retention_days: days }) =>
  days ? ` They are removed after ${plural(days, "day")}.` : "";

export const loading = () =>
  h("div.loading", { role: "status" }, h("span.spinner"), h("span.hint", "Loading"));

export const emptyState = (symbol, heading, text, action) =>
  h("div.empty", h("span.halo", icon(symbol)), heading, h("p.hint", text), action);

/**
 * Keeps a page live: `refresh()` resolves to whether work is under way, and so is due again soon.
 * `trouble` is an element that says why the page is behind, for as long as it is.
 */
export function keepLive(signal, refresh) {
  const trouble = h("p.error", { role: "status" });
  const pollIn = poller(signal, async () => {
    try {
      const busy = await refresh();
      fill(trouble);
      return busy ? POLL_MS.busy : POLL_MS.idle;
    } catch (error) {
      fill(trouble, error.message);
      return POLL_MS.idle;
    }
  });
  pollIn(POLL_MS.busy);
  return { trouble, pollIn };
}

/** An action that runs once at a time, and whose error shows as a toast on its own page. */
export function attempt(action) {
  let running = false;
  return async (...values) => {
    if (running) return;
    running = true;
    const [toasts, signal] = [fill(document.getElementById("toast")), visitSignal()];
    try {
      await action(...values);
    } catch (error) {
      if (!signal.aborted) fill(toasts, toast(error.message, signal));
    }
    running = false;
  };
}

function toast(message, signal) {
  const dismiss = () => element.remove();
  const button = h("button.small", { onclick: dismiss }, "Dismiss");
  const element = h("div.card", notice("bad", message), button);
  signal.addEventListener("abort", dismiss);
  setTimeout(dismiss, TOAST_MS);
  return element;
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
