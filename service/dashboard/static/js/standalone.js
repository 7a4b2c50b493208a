// The entry of the report as one file.
import { resultView } from "./result/view.js";

const report = JSON.parse(document.getElementById("report").textContent);
document.querySelector("main").append(resultView(report));
