// A report, from its verdict down to its details. It calls no API, so it also works as one file.
import { h } from "../lib/dom.js";
import { layerNames } from "../lib/layer-names.js";
import { fakeQuantCard, portsCard, runCard } from "./details.js";
import { findingsCard } from "./findings.js";
import { layersCard, trialsCard } from "./layers.js";
import { outputsCard } from "./outputs.js";
import { picturesCard } from "./pictures.js";
import { tensorBrowser } from "./tensors.js";
import { verdictCard } from "./verdict.js";

/**
 * The dashboard adds the elements `download` and `history`, `applyRemedy(change)`, and the `tensor`
 * to open with `onTensor(name)` to keep it in the address.
 */
export function resultView(report, { download, history, applyRemedy, tensor, onTensor } = {}) {
  const named = [report.layers, report.tensors, report.fake_quants].flat();
  const showName = layerNames(named);
  const tensors = tensorBrowser(report.tensors, showName, tensor, onTensor);
  return h(
    "div.stack",
    verdictCard(report, download),
    history,
    findingsCard(report.findings, tensors.link, applyRemedy),
    outputsCard(report),
    picturesCard(report),
    layersCard(report.layers, tensors.link),
    report.trials.length > 1 && trialsCard(report),
    report.tensors.length > 0 && tensors.element,
    report.fake_quants.length > 0 && fakeQuantCard(report.fake_quants, showName, tensors.link),
    portsCard(report),
    runCard(report),
  );
}
