// Chart.js (the global `Chart`) in the page's colours.
import { h } from "./dom.js";
import { bytes, decibels, real } from "./format.js";

const LEAST_LOSS = 0.01; // in points: where an exact file stands on a logarithmic axis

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

/** With a tick at each power of ten. */
export const LOGARITHMIC = {
  type: "logarithmic",
  afterBuildTicks(scale) {
    scale.ticks = scale.ticks.filter(({ value }) => Number.isInteger(Math.log10(value)));
  },
};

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

/**
 * Points of `{ label, note, tag, bytes, loss, sqnr_db, token, hollow }`. The token names a colour.
 * Quality is the task lost, or the SQNR that `sqnrTitle` names if a point is too old to have that.
 */
export function sizeAgainstQuality(points, sqnrTitle, onPick) {
  const byLoss = points.every((point) => point.loss != null);
  const quality = (point) => (byLoss ? `${real(point.loss)} points lost` : decibels(point.sqnr_db));
  const describe = (index) => {
    const point = points[index];
    return [point.label, `${bytes(point.bytes)}, ${quality(point)}`, point.note ?? []].flat();
  };
  function colours(tokenOf) {
    const resolved = new Map([...new Set(points.map(tokenOf))].map((each) => [each, colour(each)]));
    return points.map((point) => resolved.get(tokenOf(point)));
  }
  return chart("File size against quality; the table has the same figures", () => ({
    type: "scatter",
    data: {
      datasets: [
        {
          data: points.map((point) => ({
            x: point.bytes,
            y: byLoss ? Math.max(point.loss, LEAST_LOSS) : point.sqnr_db,
          })),
          backgroundColor: colours((point) => (point.hollow ? "surface" : point.token)),
          borderColor: colours((point) => (point.hollow ? point.token : "surface")),
          borderWidth: 2,
          clip: false,
          pointRadius: 7,
          pointHoverRadius: 9,
        },
      ],
    },
    options: {
      scales: {
        x: axis("File size", bytes, { grace: "10%", beginAtZero: true }),
        y: byLoss
          ? axis("Points lost", real, {
              ...LOGARITHMIC,
              reverse: true,
              suggestedMin: 0.1,
              suggestedMax: 10,
            })
          : axis(sqnrTitle, real, { grace: 1 }),
      },
      layout: { padding: { top: 10 } },
      plugins: { tooltip: tooltip(describe) },
      onClick: (_, [item]) => item && onPick?.(points[item.index]),
    },
    plugins: [pointTags(points)],
  }));
}
