// The charts, and the choices that all of them follow.
const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("data").textContent);
const { runs, groups } = page;

// Text from a trace enters the page as text nodes alone. Plotly is given none, as it reads tags.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}
const PALETTE = ["#2f74e0", "#e8770f", "#14a077", "#c04fc4", "#d9444a", "#a08c14", "#19a3c4", "#8464e8"];
const colour = (g) => PALETTE[g] ?? `hsl(${Math.round(g * 137.508) % 360}, ${40 + (g % 3) * 15}%, ${42 + (g % 2) * 16}%)`;
const swatch = (parent, g) => (add(parent, "span", "", "swatch").style.background = colour(g));
const whole = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
const precise = (value) => (Math.abs(value) >= 1e5 && Math.abs(value) < 1e15 ? whole(value) : `${+value.toPrecision(6)}`);

const choice = { hidden: new Set(), opened: new Set(), smoothing: 0, zoom: {} };
const charts = [], followers = [];

function choose(change) {
  change();
  hideTip();
  for (const chart of charts) chart.stale = true;
  for (const follow of followers) follow();
  drawVisible();
}

// Only the charts in sight are drawn, one at a time, so that a page of hundreds answers at once.
let pending;
function drawVisible() {
  delete document.body.dataset.drawn;
  clearTimeout(pending);
  pending = setTimeout(() => {
    const next = charts.find((chart) => chart.stale && inSight(chart.plot));
    if (!next) return (document.body.dataset.drawn = "all");
    draw(next);
    drawVisible();
  });
}
function inSight(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > -300 && top < innerHeight + 300 && node.offsetWidth && !node.closest("details:not([open])");
}
const watcher = new IntersectionObserver(drawVisible, { rootMargin: "250px" });

function addChart(parent, data) {
  const card = add(parent, "div", "", "card chart"), head = add(card, "div", "", "head");
  const title = add(head, "h3");
  for (const part of data.key.split(/(?<=[/_])/)) title.append(part, document.createElement("wbr"));
  const enlarge = add(head, "button", "Enlarge");
  if (data.non_finite) add(card, "p", `${whole(data.non_finite)} not finite, drawn as gaps`, "note");
  const chart = { data, card, plot: add(card, "div", "", "plot"), stale: true, cursor: [0, 0] };
  enlarge.onclick = () => {
    enlarge.textContent = card.classList.toggle("large") ? "Shrink" : "Enlarge";
    choose(() => card.scrollIntoView({ block: "nearest" }));
  };
  Object.assign(chart.plot, { tabIndex: 0, role: "group", ariaLabel: `${data.key}. The arrow keys read its values.` });
  chart.plot.onkeydown = (event) => readByKey(chart, event);
  chart.plot.onblur = () => {
    hideTip();
    if (chart.plot.layout?.shapes?.length) Plotly.relayout(chart.plot, { shapes: [] });
  };
  watcher.observe(chart.plot);
  charts.push(chart);
  return chart;
}

function line(curve, g, width, { dash, ...style } = {}) {
  const { x, y } = curve, color = colour(g);
  const alone = (i) => y[i] !== null && (y[i - 1] ?? null) === null && (y[i + 1] ?? null) === null;
  const size = x.length < 16 ? 5 : y.some((_, i) => alone(i)) && y.map((_, i) => (alone(i) ? 5 : 0));
  return { x, y, mode: size ? "lines+markers" : "lines", line: { color, width, dash },
           marker: { color, size: size || 0, line: { width: 0 } }, hoverinfo: "none", ...style };
}

// One run's traces: its own values, and over them their smoothed form if that differs.
function runTraces(series, grid, g, width, range, leading) {
  const run = runs[series.run], dash = run.left_out && runs.length > 1 ? "dot" : undefined;
  const name = run.label + (dash ? ` (${run.left_out})` : "");
  const tell = (curve, what) => (i) => `${name}\n${what}${precise(curve.y[i])}`;
  const raw = within(series.raw, range), smooth = smoothed(series.gridded, width);
  const style = { dash, opacity: leading ? 1 : 0.6 };
  if (smooth.exact) return [line(raw, g, leading ? 2 : 1, { ...style, tell: tell(raw, "") })];
  const shown = within(smooth, range);
  const top = line(shown, g, leading ? 2 : 1, { ...style, tell: tell(shown, "smoothed ") });
  return leading && runs.length <= 8 ? [line(raw, g, 1, { opacity: 0.22, tell: tell(raw, "") }), top] : [top];
}

// A configuration's mean: solid and banded while all its runs last, and dashed once some have ended.
function meanTraces(scored, grid, g, width, range) {
  const curves = scored.map(({ start, gridded }) => ({ start, ...smoothed(gridded, width) }));
  const mean = within(averaged(grid, curves, page.t_quantiles), range), size = mean.x.length;
  const all = (i) => mean.n[i] === scored.length, what = curves.every((curve) => curve.exact) ? "mean" : "smoothed mean";
  const tell = (i) => `${groups[g].label}\n${what} ${precise(mean.y[i])} of ${mean.n[i]}`
    + (all(i) ? " runs" : ` of the ${scored.length} runs`)
    + (mean.low[i] === null ? "" : `\n95% interval ${precise(mean.low[i])} to ${precise(mean.high[i])}`);
  const only = (holds) => ({ x: mean.x, y: mean.y.map((value, i) => (holds(i) ? value : null)) });
  const bands = stretches(size, (i) => all(i) && mean.low[i] !== null).map((stretch) => {
    const part = (values) => values.slice(...stretch);
    return { x: [...part(mean.x), ...part(mean.x).reverse()], y: [...part(mean.high), ...part(mean.low).reverse()],
             name: "band", mode: "none", fill: "toself", fillcolor: colour(g), opacity: 0.16, hoverinfo: "skip" };
  });
  const partial = (i) => i >= 0 && i < size && !all(i);
  const rest = only((i) => partial(i - 1) || partial(i) || partial(i + 1));
  return [
    ...bands,
    line(only(all), g, 2.4, { name: "mean", tell }),
    ...(mean.n.every((_, i) => all(i)) ? [] : [line(rest, g, 1.4, { name: "rest", dash: "dash", tell })]),
  ];
}

function tracesOf({ unit, groups: parts }) {
  const range = choice.zoom[unit], width = choice.smoothing * page.spans[unit];
  return parts.filter(({ group }) => !choice.hidden.has(group)).flatMap(({ group: g, grid, series: stored }) => {
    const series = stored.map((one) => ({ ...one, gridded: { x: grid.slice(one.start, one.start + one.y.length), y: one.y } }));
    const scored = series.filter(({ run }) => !runs[run].left_out);
    const leads = (one) => !scored.length || (scored.length === 1 && one === scored[0]);
    const shown = series.filter((one) => leads(one) || choice.opened.has(g));
    return [
      ...(scored.length > 1 ? meanTraces(scored, grid, g, width, range) : []),
      ...shown.flatMap((one) => runTraces(one, grid, g, width, range, leads(one))),
    ];
  });
}

function draw(chart) {
  const { plot, data: { unit } } = chart, isNew = !chart.traces, style = getComputedStyle(document.body);
  const axis = { gridcolor: style.getPropertyValue("--grid"), zeroline: false, automargin: true };
  chart.stale = false;
  chart.traces = tracesOf(chart.data);
  Plotly.react(plot, chart.traces.map(({ tell, ...trace }) => trace), {
    width: plot.clientWidth, height: plot.clientHeight, margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: "closest",
    font: { family: style.fontFamily, size: 12, color: style.getPropertyValue("--faint") },
    // Under a finger, a drag belongs to the page. The fields above the charts zoom them there.
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, exponentformat: "SI", title: { text: unit, standoff: 4, font: { size: 12 } },
             range: choice.zoom[unit]?.slice(), autorange: !choice.zoom[unit] },
    yaxis: { ...axis, exponentformat: "e", fixedrange: true },
  }, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
  if (!isNew) return;
  const point = ({ points: [{ curveNumber, pointNumber }], event }) =>
    showTip(pointText(chart, chart.traces[curveNumber], pointNumber), event.clientX, event.clientY);
  plot.on("plotly_hover", point);
  plot.on("plotly_click", point);
  plot.on("plotly_unhover", hideTip);
  plot.on("plotly_doubleclick", () => choose(() => (choice.zoom = {})));
  plot.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
    if (from !== undefined && to !== undefined) choose(() => (choice.zoom[unit] = [Math.floor(from), Math.ceil(to)]));
  });
}

const pointText = (chart, trace, i) => `${trace.tell(i)}\n${chart.data.unit} ${whole(trace.x[i])}`;

// Left and right walk along a curve, and up and down change the curve.
function readByKey(chart, event) {
  const moves = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] };
  const traces = (chart.traces ?? []).filter((trace) => trace.tell && trace.y.some((value) => value !== null));
  if (!moves[event.key] || !traces.length) return;
  event.preventDefault();
  const clamp = (value, size) => Math.max(0, Math.min(value, size - 1)), [across, along] = moves[event.key];
  const which = clamp(chart.cursor[0] + across, traces.length), trace = traces[which];
  const places = [...trace.y.keys()].filter((i) => trace.y[i] !== null);
  chart.cursor = [which, clamp(chart.cursor[1] + along, places.length)];
  const i = places[chart.cursor[1]], { left, top } = chart.plot.getBoundingClientRect();
  const rule = { type: "line", x0: trace.x[i], x1: trace.x[i], yref: "paper", y0: 0, y1: 1, line: { color: trace.line.color, width: 1 } };
  Plotly.relayout(chart.plot, { shapes: [rule] });
  showTip(pointText(chart, trace, i), left + 40, top);
}

// Plotly's own label is cut at the chart's edge. This one stays whole, inside the window.
function showTip(text, x, y) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: false });
  const room = document.documentElement;
  const place = (at, size, limit) => Math.max(8, at + 14 + size > limit - 8 ? at - 14 - size : at + 14);
  tip.style.left = `${place(x, tip.offsetWidth, room.clientWidth)}px`;
  tip.style.top = `${place(y, tip.offsetHeight, room.clientHeight)}px`;
}
function hideTip() {
  byId("tip").hidden = true;
}

addEventListener("scroll", hideTip);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("resize", () => choose(() => {}));
matchMedia("(prefers-color-scheme: dark)").onchange = () => choose(() => {});
