// A control with its label, its hint, and a place beside it for an error.
import { fill, h, uniqueId } from "../lib/dom.js";

/** `setError(message)` shows an error, and with no message clears it. */
export function field(label, control, hint) {
  const id = (control.id = uniqueId());
  const advice = h("p.hint", { id: `${id}-hint` }, hint);
  const error = h("p.error", { id: `${id}-error`, role: "alert" });
  const title = h(control.labels ? "label" : "span.label", { id: `${id}-label` }, label);
  if (control.labels) title.htmlFor = id;
  else control.setAttribute("aria-labelledby", title.id);
  const parts = control.type === "checkbox" ? h("div.row", control, title) : [title, control];
  control.setAttribute("aria-describedby", `${advice.id} ${error.id}`);
  function setError(message = "") {
    if (error.textContent !== message) fill(error, message);
    control.ariaInvalid = message ? "true" : null;
    if (message) control.closest("details")?.setAttribute("open", "");
  }
  const element = h("div.field", parts, advice, error);
  const setHint = (text) => fill(advice, text);
  return {
    element,
    label,
    control,
    setError,
    setHint,
    focus: () => (control.querySelector("select") ?? control).focus(),
  };
}
