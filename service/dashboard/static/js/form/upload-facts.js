// What a worker saw in an uploaded file.
import { h } from "../lib/dom.js";
import { plural, shape } from "../lib/format.js";
import { name } from "../lib/widgets.js";
import { findingList } from "../result/findings.js";

const MAX_PORTS = 6;

/** No job can use it. An error that names a recipe field, or is the service's own, may pass. */
export const isUnusable = ({ error }) => Boolean(error?.bad_input && !error.field);

export function describeUpload({ summary, error }) {
  if (!summary) return error ? "could not be read" : "reading it";
  if (summary.arrays) return `${summary.format}, ${plural(summary.samples, "sample")}`;
  const trained = summary.fake_quants ? `, ${plural(summary.fake_quants, "fake-quant node")}` : "";
  return `${summary.format}, ${plural(summary.parameters, "parameter")}${trained}`;
}

export function uploadDetails(item) {
  const ports = item.inputs ?? item.arrays ?? [];
  const port = (p) => h("li", name(p.name), h("code", `${p.type} ${shape(p.shape)}`));
  const rest = ports.length > MAX_PORTS && h("li", `and ${ports.length - MAX_PORTS} more`);
  const findings = item.summary?.findings ?? [];
  const heading = h("li.hint", item.inputs ? "Inputs" : "Arrays");
  return [
    ports.length > 0 && h("ul.ports", heading, ports.slice(0, MAX_PORTS).map(port), rest),
    findings.length > 0 && findingList(findings, name),
    item.error && !isUnusable(item) && h("p.advice", item.error.message),
  ];
}
