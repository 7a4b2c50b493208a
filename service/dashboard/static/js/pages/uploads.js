// The stored models and datasets, to start from or to delete.
import { call, get, isActive, search } from "../app/api.js";
import { confirmDeletion } from "../app/dialogs.js";
import {
  attempt,
  cursorPager,
  describeRetention,
  iconButton,
  keepLive,
  pageHead,
} from "../app/states.js";
import { remember } from "../app/visit.js";
import { describeUpload, isUnusable } from "../form/upload-facts.js";
import { h, refill } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { card, name, table } from "../lib/widgets.js";

const PAGE_SIZE = 15;

export async function uploadsPage(route) {
  const [limits, ...cards] = await Promise.all([
    get("limits", route.signal),
    uploadsCard("Models", "model", route),
    uploadsCard("Datasets", "dataset", route),
  ]);
  const hint = `The service keeps one copy of equal files.${describeRetention(limits)}`;
  return [pageHead("Uploads", hint), h("div.stack", cards)];
}

async function uploadsCard(title, kind, { query, signal }) {
  const list = h("div");
  const link = (to) => `#/uploads${search({ ...Object.fromEntries(query), [kind]: to })}`;
  let drawn;

  async function refresh() {
    const cursor = query.get(kind);
    const { items, next } = await get(`${kind}s`, signal, { cursor, limit: PAGE_SIZE });
    if (cursor && !items.length) {
      query.delete(kind);
      remember(link());
      return refresh();
    }
    const state = JSON.stringify([next, items.map((item) => item.id + item.status)]);
    if (state !== drawn) {
      const none = h(
        "p.hint",
        "None yet. ",
        h("a", { href: "#/new" }, "Start a job"),
        " with one.",
      );
      const rows = items.length ? table(title, columns(kind, refresh), items) : none;
      refill(list, rows, cursorPager(cursor, next, link));
    }
    drawn = state;
    return items.some(isActive);
  }

  await refresh();
  return card(title, null, keepLive(signal, refresh).trouble, list);
}

function columns(kind, refresh) {
  const remove = attempt(async (upload) => {
    const loss = [
      h("bdi.strong", upload.name),
      ` (${bytes(upload.bytes)}, ${moment(upload.created_at)})`,
      " goes for good. Results that were made from it stay.",
    ];
    if (!(await confirmDeletion(`Delete the ${kind}?`, loss))) return;
    await call("DELETE", `${kind}s/${upload.id}`);
    await refresh();
  });
  const actions = (upload) =>
    h(
      "div.row.actions",
      !isUnusable(upload) && h("a.button.small", { href: `#/new?${kind}=${upload.id}` }, "Use"),
      iconButton("trash", "Delete", { onclick: () => remove(upload), "data-key": upload.id }),
    );
  const title = (upload) => [name(upload.name), h("p.error.wrap", upload.error?.message)];
  return [
    ["Name", title, "grow"],
    ["Contents", (upload) => h("span.hint", name(describeUpload(upload))), "grow minor"],
    ["Size", (upload) => bytes(upload.bytes), "number"],
    ["Uploaded", (upload) => h("span.hint", moment(upload.created_at)), "number minor"],
    [h("span.unseen", "Actions"), actions],
  ];
}
