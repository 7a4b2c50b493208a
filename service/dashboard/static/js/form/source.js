// Choosing a model or a dataset: drop it, browse for it, or pick an earlier upload.
import { get, isActive, upload } from "../app/api.js";
import { iconButton } from "../app/states.js";
import { fill, h, icon, uniqueId } from "../lib/dom.js";
import { bytes, moment, plural, shape } from "../lib/format.js";
import { name, select } from "../lib/widgets.js";
import { findingList } from "../result/findings.js";

const MAX_PORTS = 6;

export function describeUpload({ summary, error }) {
  if (!summary) return error ? "could not be read" : "reading it";
  if (summary.arrays) return `${summary.format}, ${plural(summary.samples, "sample")}`;
  const trained = summary.fake_quants ? `, ${plural(summary.fake_quants, "fake-quant node")}` : "";
  return `${summary.format}, ${plural(summary.parameters, "parameter")}${trained}`;
}

/** Its element fires `input` when the choice, or what is known of it, changes. */
export function sourcePicker({ collection, label, formats, stored, limits, signal }) {
  const id = uniqueId();
  const [body, error] = [h("div"), h("p.error", { role: "alert" })];
  const element = h("div.field.source", { role: "group", "aria-labelledby": id });
  let chosen;
  let work = new AbortController();
  let arrival = Promise.resolve(true);

  /** Ends the work on the last choice, and gives the signal for the next. */
  function startOver() {
    work.abort();
    work = new AbortController();
    arrival = Promise.resolve(true);
    fill(error);
    return AbortSignal.any([signal, work.signal]);
  }

  function show(item, ...content) {
    const hadFocus = element.contains(document.activeElement);
    chosen = item;
    fill(body, content);
    if (hadFocus) body.querySelector("input, button").focus();
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function showEmpty() {
    const input = h("input.unseen", { type: "file", "aria-label": `${label} file` });
    input.addEventListener("change", () => input.files.length && take(input.files[0]));
    const words = h("span", "Drop a file, or ", h("span.browse", "browse"));
    const earlier = stored.map((item) => [
      item.id,
      `${item.name} (${bytes(item.bytes)}, ${moment(item.created_at)})`,
    ]);
    const pick = {
      "aria-label": `${label}: earlier uploads`,
      onchange: (e) => choose(e.target.value),
    };
    show(
      undefined,
      h("label.drop", input, icon("upload"), words, h("span.hint", formats)),
      stored.length > 0 && select(pick, [["", "Or pick an earlier upload"], ...earlier]),
    );
  }

  function fileBox(title, note, ...more) {
    const remove = iconButton("bad", `Remove ${label}`, {
      type: "button",
      onclick: () => choose(),
    });
    const words = h("div", h("span.strong", name(title)), h("div.hint", note));
    return h("div.file", h("div.row", h("span.halo", icon("file")), words, remove), more);
  }

  function showStored(item) {
    const ports = item.inputs ?? item.arrays ?? [];
    const port = (p) => h("li", name(p.name), h("code", `${p.type} ${shape(p.shape)}`));
    const rest = ports.length > MAX_PORTS && h("li", `and ${ports.length - MAX_PORTS} more`);
    const findings = item.summary?.findings ?? [];
    const box = fileBox(
      item.name,
      `${bytes(item.bytes)}, ${describeUpload(item)}`,
      ports.length > 0 &&
        h(
          "ul.ports",
          h("li.hint", item.inputs ? "Inputs" : "Arrays"),
          ports.slice(0, MAX_PORTS).map(port),
          rest,
        ),
      findings.length > 0 && findingList(findings, name),
    );
    show(item, box);
    fill(error, item.error?.message);
  }

  /** Shows an upload as soon as it is there, and again once a worker has looked at it. */
  function receive(pending, current) {
    const fail = (problem) => {
      if (current.aborted) return false;
      showEmpty();
      fill(error, problem.message);
      arrival = Promise.resolve(true);
      return false;
    };
    async function watch(item) {
      showStored(item);
      if (!stored.some((other) => other.id === item.id)) stored.unshift(item);
      while (isActive(item)) {
        item = await get(`${collection}/${item.id}`, current, { wait: 30 });
        if (!isActive(item)) showStored(item);
      }
    }
    arrival = pending.then(() => true, fail);
    pending.then(watch).catch(() => {}); // Without the worker's view, the upload is still usable.
  }

  function take(file) {
    const current = startOver();
    const limit = limits.max_upload_bytes;
    if (file.size > limit) {
      showEmpty();
      return fill(error, `The file has ${bytes(file.size)}; this service takes ${bytes(limit)}.`);
    }
    const bar = h("progress", { value: 0, "aria-label": `Uploading ${label}` });
    show(undefined, fileBox(file.name, `Uploading ${bytes(file.size)}`, bar));
    receive(
      upload(collection, file, current, (fraction) => (bar.value = fraction)),
      current,
    );
  }

  function choose(uploadId) {
    const current = startOver();
    if (uploadId) receive(get(`${collection}/${encodeURIComponent(uploadId)}`, current), current);
    else showEmpty();
  }

  element.addEventListener("dragover", () => element.classList.add("over"));
  element.addEventListener("dragleave", () => element.classList.remove("over"));
  element.addEventListener("drop", ({ dataTransfer: { files, items } }) => {
    element.classList.remove("over");
    if (files.length > 1 || items[0]?.webkitGetAsEntry()?.isDirectory) {
      fill(error, "Drop one file. For a folder or several files, zip them first.");
    } else if (files.length) take(files[0]);
  });

  function setError(message) {
    fill(error, message);
    body.querySelector("input, button")?.focus();
  }

  fill(element, h("span.label", { id }, label), body, error);
  // `settled` resolves to whether an upload that is under way arrived.
  return { element, choose, setError, chosen: () => chosen, settled: () => arrival };
}
