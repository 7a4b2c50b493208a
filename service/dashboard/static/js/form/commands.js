// The form's job as shell commands.
import { url } from "../app/api.js";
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

export function commandBlocks(request, [model = "model.tflite", data, evalData], needsKey) {
  const fields = Object.entries(request.recipe);
  const isFlag = ([key]) => WORD_FLAGS.includes(key);
  const rest = fields.filter((entry) => !isFlag(entry));
  const file = quote(JSON.stringify(Object.fromEntries(rest)));
  const command = lines(
    `fewbits quantize ${path(model)}`,
    data && `--data ${path(data)}`,
    evalData && `--eval-data ${path(evalData)}`,
    fields.filter(isFlag).map(([key, value]) => `--${key} ${quote(String(value))}`),
    rest.length && "--recipe recipe.json",
    `--server ${quote(url("").slice(0, -"/v1/".length))}`,
    "-o quantized.tflite",
  );
  const body = { ...request, model_id: request.model_id ?? "MODEL_ID" };
  const curl = lines(
    `curl ${quote(url("jobs"))}`,
    needsKey && '-H "Authorization: Bearer $FEWBITS_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quote(JSON.stringify(body, null, 2))}`,
  );
  return [
    codeBlock(
      "fewbits command",
      (rest.length ? `printf %s ${file} > recipe.json\n` : "") + command,
    ),
    codeBlock("curl command", curl),
  ];
}
