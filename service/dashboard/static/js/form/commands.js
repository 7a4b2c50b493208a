// The form's job as shell commands.
import { url } from "../app/api.js";
import { h } from "../lib/dom.js";
import { codeBlock } from "../lib/widgets.js";

const WORD_FLAGS = ["scheme", "effort", "target"];

/** A control character could act on the terminal that it is pasted into, even within quotes. */
const spelt = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** One word for a POSIX shell. */
function quote(text) {
  if (/^[\w./:-]+$/.test(text)) return text;
  return `'${text.replace(/(?!\n)\p{Cc}/gu, spelt).replaceAll("'", "'\\''")}'`;
}

const path = (file) => quote(file.startsWith("-") ? `./${file}` : file);
const lines = (...parts) => parts.flat().filter(Boolean).join(" \\\n  ");

function fewbitsCommand(request) {
  const fields = Object.entries(request.recipe);
  const isFlag = ([key, value]) => WORD_FLAGS.includes(key) && typeof value === "string";
  const rest = fields.filter((entry) => !isFlag(entry));
  const file = quote(JSON.stringify(Object.fromEntries(rest)));
  const command = lines(
    `fewbits quantize ${path(request.model_name ?? "MODEL")}`,
    request.dataset_name && `--data ${path(request.dataset_name)}`,
    request.eval_dataset_name && `--eval-data ${path(request.eval_dataset_name)}`,
    fields.filter(isFlag).map(([key, value]) => `--${key} ${quote(value)}`),
    rest.length && "--recipe -",
    request.name && `--name=${quote(request.name)}`,
    `--server ${quote(url("").slice(0, -"/v1/".length))}`,
    `-o quantized.${/\.litertlm$/i.test(request.model_name) ? "litertlm" : "tflite"}`,
  );
  return (rest.length ? `printf %s ${file} |\n` : "") + command;
}

function curlCommand(request, needsKey) {
  const body = { ...request, model_id: request.model_id ?? "MODEL_ID" };
  return lines(
    `curl ${quote(url("jobs"))}`,
    needsKey && '-H "Authorization: Bearer $FEWBITS_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quote(JSON.stringify(body, null, 2))}`,
  );
}

/** The first names files and the second their ids, so each waits until it knows them all. */
export function commandBlocks(request, files, needsKey) {
  const knows = (key) => files.every((file) => !file.arrival || file[key]);
  return [
    knows("name") && codeBlock("fewbits command", fewbitsCommand(request)),
    knows("id")
      ? codeBlock("curl command", curlCommand(request, needsKey))
      : h("p.hint", "The curl command comes when the upload ends."),
  ];
}
