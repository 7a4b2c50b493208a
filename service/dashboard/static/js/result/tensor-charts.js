// One tensor's histogram with its range drawn in, and its scales.
import { LOGARITHMIC, axis, chart, colour, legend, tooltip, wholeNumber } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { count, extent, range, real } from "../lib/format.js";

const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

/** Shades the real values that the grid can hold. */
const rangeBand = (grid) => ({
  id: "rangeBand",
  beforeDatasetsDraw({ ctx, scales, chartArea: { top, height } }) {
    const [left, right] = [grid.min, grid.max].map((value) => scales.x.getPixelForValue(value));
    ctx.save();
    Object.assign(ctx, { fillStyle: colour("accent"), globalAlpha: 0.09 });
    ctx.fillRect(left, top, right - left, height);
    ctx.globalAlpha = 0.8;
    for (const edge of [left, right]) ctx.fillRect(edge - 0.75, top, 1.5, height);
    ctx.restore();
  },
});

export function histogramFigure({ low, high, counts }, grid) {
  const width = (high - low) / counts.length;
  const centres = counts.map((_, index) => low + (index + 0.5) * width);
  const clipped = centres.map(
    (x) => grid && (x < grid.min - width / 2 || x > grid.max + width / 2),
  );
  const [min, max] = [Math.min(low, grid?.min ?? low), Math.max(high, grid?.max ?? high)];
  const margin = (max - min) * 0.03;
  const describe = (index) => [
    range(low + index * width, low + (index + 1) * width),
    `${count(counts[index])} sampled values${clipped[index] ? ", clipped" : ""}`,
  ];
  const held = grid && `Range of the grid: ${range(grid.min, grid.max)}`;
  const drawn = chart(`Histogram of values from ${range(low, high)}`, () => {
    const [inside, outside] = [colour("accent"), colour("series2")];
    const dataset = {
      data: counts.map((y, index) => ({ x: centres[index], y: y || null })),
      backgroundColor: clipped.map((cut) => (cut ? outside : inside)),
      barPercentage: 0.88,
      categoryPercentage: 1,
    };
    const ends = { min: min - margin, max: max + margin, offset: false, grid: { display: false } };
    // On a linear axis the rare outliers, which decide a range, would not show.
    const room = { min: 0.5, max: 2 * extent(counts)[1] };
    const logarithmic = { ...LOGARITHMIC, ...room };
    return {
      type: "bar",
      data: { datasets: [dataset] },
      options: {
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: { x: axis("Value", real, ends), y: axis("Count", compact, logarithmic) },
        plugins: { tooltip: tooltip(describe) },
      },
      plugins: grid ? [rangeBand(grid)] : [],
    };
  });
  const entries = [["accent", "Values"], grid && ["band", held]];
  if (clipped.some((cut, index) => cut && counts[index])) entries.push(["series2", "Clipped"]);
  return h("figure", drawn, legend(entries.filter(Boolean)));
}

export function scalesFigure(scales) {
  const describe = (index) => [`Channel ${index}`, `scale ${real(scales[index])}`];
  const drawn = chart(`The scales of ${count(scales.length)} channels`, () => ({
    type: "line",
    data: {
      datasets: [
        {
          data: scales.map((y, x) => ({ x, y })),
          borderColor: colour("series3"),
          backgroundColor: colour("series3"),
          borderWidth: 1.25,
          clip: false,
          pointRadius: scales.length > 64 ? 0 : 2.5,
        },
      ],
    },
    options: {
      parsing: false,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      scales: {
        x: axis("Channel", wholeNumber, { max: scales.length - 1, grid: { display: false } }),
        y: axis("Scale", real, { beginAtZero: true }),
      },
      plugins: { tooltip: tooltip(describe) },
    },
  }));
  return h("figure.short", drawn);
}
