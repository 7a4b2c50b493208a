// Figures as people read them. A figure that is missing shows as a dash.

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

export const count = orDash((value) => value.toLocaleString("en"));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const decibels = orDash((value) => `${value.toFixed(1)} dB`);
export const percent = orDash((value) => `${(value * 100).toFixed(1)}%`);
export const points = orDash((value) => value.toFixed(value < 1 ? 2 : 1));
export const milliseconds = orDash((value) => `${threeDigits(value)}\u00a0ms`);
export const shape = (sizes) => sizes.map((size) => (size < 0 ? "?" : size)).join("×") || "scalar";

export const real = orDash((value) => {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6)
    ? value.toExponential(2)
    : String(Number(value.toPrecision(4)));
});

export const range = (low, high) => (low === high ? real(low) : `${real(low)} to ${real(high)}`);

/** The least and the greatest of a list that may be too long to spread into `Math.min`. */
export function extent(values) {
  return [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
}

export const bytes = orDash((value) => {
  const units = ["B", "kB", "MB", "GB", "TB"];
  for (; Math.abs(value) >= 999.5 && units.length > 1; units.shift()) value /= 1000;
  return `${threeDigits(value)}\u00a0${units[0]}`;
});

export const duration = orDash((seconds) => {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
});

/** "3.9× smaller", or its opposite when `after` is the greater. */
export function ratio(before, after, less, more) {
  const times = Math.max(before / after, after / before).toFixed(1);
  return times === "1.0" ? "about the same" : `${times}× ${after < before ? less : more}`;
}

export const moment = (time, timeStyle = "short") =>
  new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle });
