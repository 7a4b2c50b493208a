// The stored models and datasets, to start from or to delete.
import { call, get, search } from "../app/api.js";
import { attempt, confirmDeletion, cursorPager, iconButton, pageHead } from "../app/states.js";
import { describeUpload } from "../form/source.js";
import { h } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { card, name, table } from "../lib/widgets.js";

const PAGE_SIZE = 15;

export async function uploadsPage(route) {
  const cards = await Promise.all([
    uploadsCard("Models", "model", route),
    uploadsCard("Datasets", "dataset", route),
  ]);
  const hint = "The service keeps each file once, until you delete it.";
  return [pageHead("Uploads", hint), h("div.stack", cards)];
}

async function uploadsCard(title, kind, { query, signal, reload }) {
  const cursor = query.get(kind);
  const { items, next } = await get(`${kind}s`, signal, { cursor, limit: PAGE_SIZE });
  const remove = attempt(async (upload) => {
    const loss = [h("bdi", upload.name), " goes for good. Results that were made from it stay."];
    if (!(await confirmDeletion(`Delete the ${kind}?`, loss))) return;
    await call("DELETE", `${kind}s/${upload.id}`);
    reload();
  });
  const actions = (upload) =>
    h(
      "div.row.actions",
      h("a.button.small", { href: `#/new?${kind}=${upload.id}` }, "Use"),
      iconButton("trash", "Delete", { onclick: () => remove(upload) }),
    );
  const columns = [
    ["Name", (upload) => name(upload.name), "grow"],
    ["Contents", (upload) => h("span.hint", name(describeUpload(upload))), "grow minor"],
    ["Size", (upload) => bytes(upload.bytes), "number"],
    ["Uploaded", (upload) => h("span.hint", moment(upload.created_at)), "number minor"],
    [h("span.unseen", "Actions"), actions],
  ];
  const link = (to) => `#/uploads${search({ ...Object.fromEntries(query), [kind]: to })}`;
  const none = ["None yet. ", h("a", { href: "#/new" }, "Start a job"), " to upload one."];
  return card(
    title,
    !items.length && none,
    items.length > 0 && table(title, columns, items),
    cursorPager(cursor, next, link),
  );
}
