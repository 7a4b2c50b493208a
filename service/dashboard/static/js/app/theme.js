// Light or dark: the system's choice, until the user makes the other one.
import { redrawCharts } from "../lib/charts.js";
import { iconButton } from "./states.js";

const KEY = "fewbits-theme";
const { dataset } = document.documentElement;

export function themeButton() {
  dataset.theme = localStorage.getItem(KEY) ?? "";
  return iconButton("theme", "Switch between light and dark", { onclick: toggle });
}

function toggle() {
  const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  dataset.theme = dataset.theme === opposite ? "" : opposite;
  localStorage.setItem(KEY, dataset.theme);
  redrawCharts();
}
