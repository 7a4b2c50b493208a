// Chart.js (the global `Chart`) in the page's colours.
import { h } from "./dom.js";
import { bytes, decibels, real } from "./format.js";

/** A colour of the style sheet, as the current theme resolves it. */
export function colour(token) {
  const probe = document.body.appendChild(h("i"));
  probe.style.color = `var(--${token})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

/** Holds a chart for just as long as it is on the page. */
class ChartElement extends HTMLElement {
  connectedCallback() {
    Object.assign(Chart.defaults, {
      animation: false,
      maintainAspectRatio: false,
      color: colour("muted"),
    });
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    Chart.defaults.plugins.legend.display = false;
    Object.assign(Chart.defaults.plugins.tooltip, { displayColors: false, padding: 10 });
    this.chart = new Chart(this.firstChild, this.configure());
  }

  disconnectedCallback() {
    this.chart.destroy();
  }
}
customElements.define("fewbits-chart", ChartElement);

export function redrawCharts() {
  for (const element of document.querySelectorAll("fewbits-chart")) {
    element.disconnectedCallback();
    element.connectedCallback();
  }
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);

/** `configure` gives the Chart.js configuration, and is called again when the theme changes. */
export function chart(description, configure) {
  const canvas = h("canvas", { role: "img", "aria-label": description });
  return Object.assign(h("fewbits-chart", canvas), { configure });
}

export const axis = (title, tick, more = {}) => ({
  type: "linear",
  title: { display: true, text: title },
  border: { display: false },
  grid: { color: colour("line"), tickLength: 0 },
  ticks: { callback: tick, maxTicksLimit: 7, maxRotation: 0, padding: 8, includeBounds: false },
  ...more,
});

export const wholeNumber = (value) => (Number.isInteger(value) ? value : null);

/** `describe(index)` gives the tooltip's title and then its lines. */
export const tooltip = (describe) => ({
  callbacks: {
    title: ([item]) => describe(item.dataIndex)[0],
    label: (item) => describe(item.dataIndex).slice(1),
  },
});

export const legend = (entries) =>
  h(
    "ul.legend",
    entries.map(([token, label]) => h("li", h(`span.swatch.${token}`), label)),
  );

/** Writes each point's tag beside it, on a side where it covers nothing. */
const pointTags = (points) => ({
  id: "pointTags",
  afterDatasetsDraw(drawn) {
    const { ctx, chartArea } = drawn;
    const dots = drawn.getDatasetMeta(0).data;
    const taken = dots.map(({ x, y }) => ({ x, y, reach: 6 }));
    const isFree = (a) =>
      a.x + a.reach < chartArea.right &&
      taken.every((b) => Math.abs(a.x - b.x) >= a.reach + b.reach || Math.abs(a.y - b.y) >= 11);
    ctx.font = `600 12px ${Chart.defaults.font.family}`;
    Object.assign(ctx, { fillStyle: colour("text"), textAlign: "center", textBaseline: "middle" });
    points.forEach(({ tag }, index) => {
      if (!tag) return;
      const { x, y } = dots[index];
      const reach = ctx.measureText(tag).width / 2;
      const sides = [
        { x: x + reach + 11, y, reach },
        { x: x - reach - 11, y, reach },
        { x, y: y - 17, reach },
        { x, y: y + 17, reach },
      ];
      const place = sides.find(isFree);
      if (!place) return;
      taken.push(place);
      ctx.fillText(tag, place.x, place.y);
    });
  },
});

/** Points of `{ label, note, tag, bytes, sqnr_db, token, hollow }`. The token names a colour. */
export function sizeAgainstQuality(points, quality, onPick) {
  const describe = (index) => {
    const point = points[index];
    return [
      point.label,
      `${bytes(point.bytes)}, ${decibels(point.sqnr_db)}`,
      point.note ?? [],
    ].flat();
  };
  const colours = (hollow) => {
    const resolved = new Map(points.map(({ token }) => [token, null]));
    for (const token of [...resolved.keys(), "surface"]) resolved.set(token, colour(token));
    return points.map((point) => resolved.get(!point.hollow === hollow ? "surface" : point.token));
  };
  return chart("File size against SQNR; the table has the same figures", () => ({
    type: "scatter",
    data: {
      datasets: [
        {
          data: points.map((point) => ({ x: point.bytes, y: point.sqnr_db })),
          backgroundColor: colours(false),
          borderColor: colours(true),
          borderWidth: 2,
          pointRadius: 7,
          pointHoverRadius: 9,
        },
      ],
    },
    options: {
      scales: {
        x: axis("File size", bytes, { grace: "10%", beginAtZero: true }),
        y: axis(quality, real, { grace: 1 }),
      },
      plugins: { tooltip: tooltip(describe) },
      onClick: (_, [item]) => item && onPick?.(points[item.index]),
    },
    plugins: [pointTags(points)],
  }));
}
