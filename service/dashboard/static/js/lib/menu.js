// A list that drops down from a button. Unlike in a <select>, arrow keys only move, and Enter chooses.
import { h, icon } from "./dom.js";

const STEPS = { ArrowDown: 1, ArrowUp: -1 };

/** The items are links or buttons. */
export function menu(label, items, attributes = {}) {
  const opener = h("summary.button", attributes, h("span", label), icon("more"));
  function close() {
    element.open = false;
    opener.focus();
  }
  function onkeydown(event) {
    if (event.key === "Escape") close();
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    element.open = true;
    const at = items.indexOf(document.activeElement);
    items
      .at(at < 0 ? Math.min(STEPS[event.key], 0) : (at + STEPS[event.key]) % items.length)
      .focus();
  }
  const onfocusout = ({ relatedTarget }) =>
    element.contains(relatedTarget) || (element.open = false);
  const list = h(
    "ul",
    { tabindex: -1, onclick: close },
    items.map((item) => h("li", item)),
  );
  const element = h("details.menu", { onkeydown, onfocusout }, opener, list);
  return element;
}
