// What a user should know, gravest first, each with its remedy.
import { h } from "../lib/dom.js";
import { card, notice, paged } from "../lib/widgets.js";

const TONES = { error: "bad", warning: "warn", info: "info" };
const gravity = (finding) => Object.keys(TONES).indexOf(finding.severity);

/** TensorFlow names a fused op after all its parts, joined by ";". The first part is enough. */
const shortened = (message) => message.replace(/;\S*[^\s,.:]/g, "…");

export function findingList(findings, tensorLink, applyRemedy) {
  const remedyButton = ({ recipe_change: change }) =>
    h(
      "div.change",
      applyRemedy &&
        h(
          "button.small",
          { onclick: (event) => applyRemedy(change, event) },
          "Apply and run again",
        ),
      h("code", JSON.stringify(change)),
    );
  const item = (finding) =>
    h(
      "li",
      notice(
        TONES[finding.severity],
        [h("span.unseen", `${finding.severity}: `), shortened(finding.message)],
        finding.tensor && h("p.subject", tensorLink(finding.tensor)),
        finding.remedy && h("p.hint", finding.remedy),
        finding.recipe_change && remedyButton(finding),
      ),
    );
  const sorted = findings.toSorted((a, b) => gravity(a) - gravity(b));
  return paged(sorted, 6, (shown) => h("ul.findings", shown.map(item)));
}

export const findingsCard = (findings, tensorLink, applyRemedy) =>
  findings.length
    ? card("Findings", null, findingList(findings, tensorLink, applyRemedy))
    : card("Findings", "Nothing in the model or the data needs your attention.");
