import { call } from "../app/api.js";
import { field } from "../form/field.js";
import { h, icon } from "../lib/dom.js";

export function signInPage(onSignedIn) {
  const input = h("input", { type: "password", required: true, autofocus: true });
  const key = field("API key", input, [
    "An operator makes one with ",
    h("code", "fewbits keys create"),
  ]);
  async function onsubmit(event) {
    event.preventDefault();
    try {
      onSignedIn(await call("POST", "session", { body: { key: input.value.trim() } }));
    } catch (error) {
      key.setError(error.message);
    }
  }
  const head = h("div.empty", h("span.halo", icon("key")), h("h1", "Sign in"));
  return h("form.card.sign-in", { onsubmit }, head, key.element, h("button.primary", "Sign in"));
}
