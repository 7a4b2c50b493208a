// Chart.js (the global `Chart`) in the page's colours.
import { h } from "./dom.js";
import { bytes, decibels } from "./format.js";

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

/** Writes each point's tag above it. */
const pointTags = (points) => ({
  id: "pointTags",
  afterDatasetsDraw(drawn) {
    const places = Map.groupBy(
      drawn.getDatasetMeta(0).data.map(({ x, y }, index) => ({ x, y, tag: points[index].tag })),
      ({ x, y }) => `${Math.round(x / 24)} ${Math.round(y / 16)}`,
    );
    const font = `600 12px ${Chart.defaults.font.family}`;
    Object.assign(drawn.ctx, { font, fillStyle: colour("text"), textAlign: "center" });
    for (const near of places.values()) {
      const tags = near.flatMap((point) => point.tag ?? []);
      drawn.ctx.fillText(tags.join(", "), near[0].x, near[0].y - 13);
    }
  },
});

/** Points of `{ label, tag, bytes, sqnr_db, token }`, where the token names a colour. */
export function sizeAgainstQuality(points, onPick) {
  const describe = (index) => {
    const point = points[index];
    return [point.label, `${bytes(point.bytes)}, ${decibels(point.sqnr_db)}`];
  };
  return chart("File size against SQNR; the table has the same figures", () => ({
    type: "scatter",
    data: {
      datasets: [
        {
          data: points.map((point) => ({ x: point.bytes, y: point.sqnr_db })),
          backgroundColor: points.map((point) => colour(point.token)),
          borderColor: colour("surface"),
          borderWidth: 2,
          pointRadius: 7,
          pointHoverRadius: 9,
        },
      ],
    },
    options: {
      layout: { padding: { top: 20 } },
      scales: {
        x: axis("File size", bytes, { grace: "10%", beginAtZero: true }),
        y: axis("SQNR (dB)", String, { grace: "10%" }),
      },
      plugins: { tooltip: tooltip(describe) },
      onClick: (_, [item]) => item && onPick?.(points[item.index]),
    },
    plugins: [pointTags(points)],
  }));
}
