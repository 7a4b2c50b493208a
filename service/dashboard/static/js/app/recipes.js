// Recipes as the API takes them: plain objects that hold only what the user chose.

export const isObject = (value) => value?.constructor === Object;

/** As a finding's `recipe_change` is meant: objects merge, and overrides append. */
export function merge(recipe, change) {
  const merged = { ...recipe };
  for (const [key, value] of Object.entries(change)) {
    const old = merged[key];
    if (isObject(old) && isObject(value)) merged[key] = merge(old, value);
    else if (Array.isArray(old) && key === "overrides") merged[key] = [...old, ...value];
    else merged[key] = value;
  }
  return merged;
}

/** The recipe that has only this value, at a dotted path. */
export const nest = (path, value) =>
  path.split(".").reduceRight((inner, key) => ({ [key]: inner }), value);

/** The recipe without the field at a dotted path, nor a section that this leaves empty. */
export function omit(recipe, path) {
  const [key, ...deeper] = path.split(".");
  const { [key]: section, ...rest } = recipe;
  if (!deeper.length || section === null) return rest;
  if (!isObject(section)) return recipe;
  const left = omit(section, deeper.join("."));
  return Object.keys(left).length ? { ...recipe, [key]: left } : rest;
}

/** Such as "w8a8 · fast · overrides". */
export function describeRecipe({ scheme = "auto", effort, target, ...rest }) {
  const refinements = Object.keys(rest).filter((key) => key !== "preprocess");
  return [scheme, effort, target, ...refinements].filter(Boolean).join(" · ");
}
