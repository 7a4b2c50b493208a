// Getting into a project, and what a tab shows once it no longer has the one that it showed.
import { call } from "../app/api.js";
import { emptyState } from "../app/states.js";
import { field } from "../form/field.js";
import { h, icon } from "../lib/dom.js";

export function signInPage(onSignedIn, lostProject) {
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
      key.focus();
    }
  }
  const why = lostProject && [
    "This browser no longer has a valid key for ",
    h("bdi", lostProject),
    ". It was revoked, or you signed out in another tab.",
  ];
  const head = h("div.empty", h("span.halo", icon("key")), h("h1", "Sign in"), h("p.hint", why));
  return h("form.card.sign-in", { onsubmit }, head, key.element, h("button.primary", "Sign in"));
}

export function otherProjectPage(shown, session, restart) {
  const [before, now] = [shown, session.project].map((project) => () => h("bdi.strong", project));
  const text = [
    ["This tab showed ", before(), ", but another has since signed in to ", now(), ". "],
    "Nothing that you last did here was carried out.",
  ];
  const actions = h(
    "div.row",
    h(
      "button.primary",
      { onclick: () => restart(session) },
      h("span", "Go on in ", h("bdi", session.project)),
    ),
    h("button", { onclick: () => restart({ signed_in: false }) }, "Use another key"),
  );
  return h("div.card", emptyState("key", h("h1", "The project has changed"), text, actions));
}
