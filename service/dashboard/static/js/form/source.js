// Choosing a model or a dataset: drop it, browse for it, or pick an earlier upload.
import { getPatiently, isActive, upload } from "../app/api.js";
import { iconButton } from "../app/states.js";
import { fill, h, icon, uniqueId } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { menu } from "../lib/menu.js";
import { name } from "../lib/widgets.js";
import { describeUpload, isUnusable, uploadDetails } from "./upload-facts.js";

const INTERRUPTED = "Its upload did not finish. Drop it in again, or remove it.";
const DELETED = "This file is no longer in the project. Drop it in again, or remove it.";

/**
 * Its `state()` is empty, or has the `name` that the user gave and: the `id` and the stored `item`,
 * a `problem`, or `arrival`, a promise, while it is on its way. A file that failed stays on show
 * until it is replaced or removed, so that no job runs without it unasked.
 * The element fires `input` when the state changes. `onSeveral(files)` says if it took them.
 */
export function sourcePicker({ collection, label, formats, stored, limits, signal, onSeveral }) {
  const id = uniqueId();
  const [body, error] = [h("div"), h("p.error", { role: "alert" })];
  const element = h("div.field.source", { role: "group", "aria-labelledby": id });
  const focus = () => body.querySelector("input, button").focus();
  let state = {};
  let work = new AbortController();

  /** Ends the work on the last choice, and gives the signal for the next. */
  function startOver() {
    work.abort();
    work = new AbortController();
    return AbortSignal.any([signal, work.signal]);
  }

  function show(next, ...content) {
    const hadFocus = element.contains(document.activeElement);
    state = next;
    fill(body, content);
    if (hadFocus) focus();
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function dropZone() {
    const input = h("input.unseen", { type: "file", "aria-label": `${label} file` });
    input.addEventListener("change", () => input.files.length && take(input.files[0]));
    const words = h("span", "Drop a file, or ", h("span.browse", "browse"));
    const earlier = (item) =>
      h(
        "button",
        { type: "button", onclick: () => choose(item) },
        name(item.name),
        h("span.hint", `${bytes(item.bytes)}, ${moment(item.created_at)}`),
      );
    return [
      h("label.drop", input, icon("upload"), words, h("span.hint", formats)),
      stored.length > 0 && menu("Or pick an earlier upload", stored.map(earlier)),
    ];
  }

  function fileBox(title, note, ...more) {
    const remove = iconButton("bad", `Remove ${label}`, {
      type: "button",
      onclick: () => choose(),
    });
    const words = h("div", h("span.strong", name(title)), h("div.hint", note));
    return h("div.file", h("div.row", h("span.halo", icon("file")), words, remove), more);
  }

  const showProblem = (title, problem) =>
    show({ name: title, problem }, fileBox(title, "Cannot be used", dropZone()));

  function showStored(item, title) {
    if (isUnusable(item)) return showProblem(title, item.error.message);
    const note = `${bytes(item.bytes)}, ${describeUpload(item)}`;
    show({ name: title, id: item.id, item }, fileBox(title, note, uploadDetails(item)));
  }

  /** Shows an upload as soon as it is there, and again once a worker has looked at it. */
  function receive(pending, title, current) {
    async function watch(item) {
      if (!stored.some((other) => other.id === item.id)) stored.unshift(item);
      while (isActive(item)) {
        item = await getPatiently(`${collection}/${item.id}`, current, { wait: 30 });
        if (!isActive(item)) showStored(item, title ?? item.name);
      }
    }
    const fail = ({ code, message }) =>
      current.aborted || showProblem(title ?? label, code === "not_found" ? DELETED : message);
    return pending.then((item) => {
      if (current.aborted) return;
      showStored(item, title ?? item.name);
      watch(item).catch(fail);
    }, fail);
  }

  function take(file) {
    const [current, limit] = [startOver(), limits.max_upload_bytes];
    if (file.size > limit) {
      const problem = `The file has ${bytes(file.size)}; this service takes ${bytes(limit)}.`;
      return showProblem(file.name, problem);
    }
    const bar = h("progress", { value: 0, "aria-label": `Uploading ${label}` });
    const sending = upload(collection, file, current, (fraction) => (bar.value = fraction));
    const next = { name: file.name, arrival: receive(sending, file.name, current) };
    show(next, fileBox(file.name, `Uploading ${bytes(file.size)}`, bar));
  }

  /** Takes what `save` gave, or a stored upload. With nothing, it empties. */
  function choose({ id: uploadId, name: title, problem } = {}) {
    const current = startOver();
    if (!uploadId) return title ? showProblem(title, problem ?? INTERRUPTED) : show({}, dropZone());
    const reading = getPatiently(`${collection}/${encodeURIComponent(uploadId)}`, current);
    const next = { name: title, id: uploadId, arrival: receive(reading, title, current) };
    show(next, fileBox(title ?? label, "Loading"));
  }

  element.addEventListener("dragover", () => element.classList.add("over"));
  element.addEventListener("dragleave", () => element.classList.remove("over"));
  element.addEventListener("drop", ({ dataTransfer: { files, items } }) => {
    element.classList.remove("over");
    const hasFolder = [...items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if (files.length === 1 && !hasFolder) take(files[0]);
    else if (files.length && (hasFolder || !onSeveral([...files]))) {
      const problem = "Drop one file here. Zip a folder, or files that belong together.";
      choose({ name: files.length > 1 ? `${files.length} files` : files[0].name, problem });
    }
  });

  fill(element, h("span.label", { id }, label), body, error);
  const setError = (message = "") => error.textContent === message || fill(error, message);
  const save = () => ({ id: state.id, name: state.name, problem: state.problem });
  return { element, label, take, choose, save, setError, focus, state: () => state };
}
