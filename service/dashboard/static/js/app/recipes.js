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

/** Pairs of a dotted path and its value as text. */
export const flatten = (recipe, prefix = "") =>
  Object.entries(recipe).flatMap(([key, value]) =>
    isObject(value) && Object.keys(value).length
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]],
  );

/** Such as "w8a8 · fast · overrides". */
export function describeRecipe({ scheme = "auto", effort, target, ...rest }) {
  const refinements = Object.keys(rest).filter((key) => key !== "preprocess");
  return [scheme, effort, target, ...refinements].filter(Boolean).join(" · ");
}
