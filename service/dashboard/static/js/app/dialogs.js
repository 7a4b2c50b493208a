// Questions that need an answer. A dialog belongs to its page: leaving the page means no.
import { field } from "../form/field.js";
import { h, uniqueId } from "../lib/dom.js";
import { visitSignal } from "./visit.js";

function ask(title, body, [refusal, consent]) {
  const id = uniqueId();
  function onsubmit(event) {
    event.preventDefault();
    dialog.close("yes");
  }
  const no = h("button", { type: "button", onclick: () => dialog.close() }, refusal);
  const form = h(
    "form.card",
    { onsubmit },
    h("h2", { id }, title),
    body,
    h("div.row", no, consent),
  );
  const dialog = document.body.appendChild(h("dialog", { "aria-labelledby": id }, form));
  dialog.showModal();
  visitSignal().addEventListener("abort", () => dialog.close());
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/** Resolves to whether the user agrees. The consequence names what will be deleted. */
export const confirmDeletion = (title, consequence) =>
  ask(title, h("p.hint", consequence), ["Keep", h("button.danger", "Delete")]);

/** Resolves to a line of text, or to null. */
export async function askFor(title, label, attributes) {
  const { element, control } = field(label, h("input", attributes));
  const agreed = await ask(title, element, ["Cancel", h("button.primary", "Save")]);
  return agreed ? control.value.trim() : null;
}
