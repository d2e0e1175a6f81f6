// The charts, which follow the choices.
const charts = [];

followers.push(() => {
  for (const chart of charts) chart.stale = true;
  drawVisible();
});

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

// A chart with no task of its own shows the chosen one.
function addChart(parent, data, task) {
  const card = add(parent, "div", "", "card chart"), head = add(card, "div", "", "head");
  const title = add(head, "h3"), log = addButton(head, "Log"), enlarge = addButton(head, "Enlarge");
  for (const part of data.key.split(/(?<=[/_])/)) title.append(part, document.createElement("wbr"));
  const plot = add(card, "div", "", "plot"), note = add(card, "p", "", "note");
  const chart = { data, task, card, plot, note, log: false, stale: true, cursor: [0, 0] };
  if (tasks.length > 1) {
    const name = add(title, "span", "", "task");
    followers.push(() => (name.textContent = ` ${tasks[task ?? choice.task].name}`));
  }
  log.title = "Use a logarithmic axis";
  toggle(log, () => chart.log, () => (chart.log = !chart.log));
  enlarge.onclick = () => {
    choose(() => (enlarge.textContent = card.classList.toggle("large") ? "Shrink" : "Enlarge"));
    card.scrollIntoView({ block: "nearest" });
  };
  Object.assign(chart.plot, { tabIndex: 0, role: "group", ariaLabel: `${data.key}. The arrow keys read its values.` });
  chart.plot.onkeydown = (event) => readByKey(chart, event);
  chart.plot.onblur = () => {
    hideTip();
    if (chart.plot.layout?.shapes?.length > chart.rules?.length) Plotly.relayout(chart.plot, { shapes: [...chart.rules] });
  };
  watcher.observe(chart.plot);
  charts.push(chart);
  return chart;
}

function line({ x, y }, color, width, { dash, ...style } = {}) {
  const alone = (i) => y[i] !== null && (y[i - 1] ?? null) === null && (y[i + 1] ?? null) === null;
  const size = x.length < 16 ? 5 : y.some((_, i) => alone(i)) && y.map((_, i) => (alone(i) ? 5 : 0));
  return { x, y, mode: size ? "lines+markers" : "lines", line: { color, width, dash },
           marker: { color, size: size || 0, line: { width: 0 } }, hoverinfo: "none", ...style };
}

// One run's traces: its own values, and over them their smoothed form if that differs.
function runTraces(series, { width, range }, leading) {
  const run = runs[series.run], followed = run === choice.followed;
  const color = followed && !choice.alone ? themed("--ink") : colour(run.group), thickness = leading ? 2 : 1;
  const dash = run.unfit && runs.length > 1 && !followed ? "dot" : undefined;
  const name = run.label + (run.unfit && runs.length > 1 ? ` (${run.status})` : "");
  const tell = (curve, what) => (i) => `${name}\n${what}${precise(curve.y[i])}`;
  const raw = within(series.raw.x ? series.raw : series.gridded, range), smooth = smoothed(series.gridded, width);
  const style = { run, dash, opacity: leading ? 1 : 0.6 }, tellRaw = tell(raw, series.raw ? "" : "about ");
  if (smooth.exact) return [line(raw, color, thickness, { ...style, tell: tellRaw })];
  const shown = within(smooth, range), top = line(shown, color, thickness, { ...style, tell: tell(shown, "smoothed ") });
  return followed || (leading && runs.length <= 8) ? [line(raw, color, 1, { run, opacity: 0.22, tell: tellRaw }), top] : [top];
}

// A configuration's mean: solid and banded while all its runs last, and dashed once some have ended.
function meanTraces(counted, grid, g, { width, range }) {
  const curves = counted.map(({ start, gridded }) => ({ start, ...smoothed(gridded, width) }));
  const mean = within(averaged(grid, curves, page.t_quantiles), range), size = mean.x.length;
  const all = (i) => mean.n[i] === counted.length, what = curves.every((curve) => curve.exact) ? "mean" : "smoothed mean";
  const tell = (i) => `${groups[g].label}\n${what} ${precise(mean.y[i])} of ${mean.n[i]}`
    + (all(i) ? " runs" : ` of the ${counted.length} runs`)
    + (mean.low[i] === null ? "" : `\nband ${precise(mean.low[i])} to ${precise(mean.high[i])}`);
  const only = (holds) => ({ x: mean.x, y: mean.y.map((value, i) => (holds(i) ? value : null)) });
  const bands = stretches(size, (i) => all(i) && mean.low[i] !== null).map((stretch) => {
    const part = (values) => values.slice(...stretch);
    return { x: [...part(mean.x), ...part(mean.x).reverse()], y: [...part(mean.high), ...part(mean.low).reverse()],
             name: "band", mode: "none", fill: "toself", fillcolor: colour(g), opacity: 0.16, hoverinfo: "skip" };
  });
  // Seeds begin and end a few steps apart, and a mean of some of them would be a spike there.
  const sliver = bands.length ? 0.02 * (mean.x.at(-1) - mean.x[0]) : -1;
  const partial = stretches(size, (i) => !all(i)).map(([start, end]) => [Math.max(start - 1, 0), Math.min(end, size - 1)])
    .filter(([first, last]) => mean.x[last] - mean.x[first] > sliver);
  const rest = only((i) => partial.some(([first, last]) => first <= i && i <= last));
  return [
    ...bands,
    line(only(all), colour(g), 2.4, { name: "mean", tell }),
    ...(partial.length ? [line(rest, colour(g), 1.4, { name: "rest", dash: "dash", tell })] : []),
  ];
}

function tracesOf(parts, range) {
  const view = { range, width: choice.smoothing * Math.max(...parts.map(({ grid }) => grid.at(-1))) };
  const others = [], followed = [];
  for (const { group: g, grid, series: stored } of parts) {
    const series = stored.map((one) => ({ ...one, gridded: { x: grid.slice(one.start, one.start + one.y.length), y: one.y } }));
    const own = series.find(({ run }) => runs[run] === choice.followed);
    if (own) followed.push(...runTraces(own, view, true));
    if (choice.alone || choice.hidden.has(g)) continue;
    const counted = series.filter(({ run }) => !runs[run].unfit);
    if (counted.length > 1) others.push(...meanTraces(counted, grid, g, view));
    for (const one of series) {
      const leads = !counted.length || (counted.length === 1 && one === counted[0]);
      if (one !== own && (leads || choice.opened.has(g))) others.push(...runTraces(one, view, leads));
    }
  }
  if (followed.length) for (const trace of others) trace.opacity = 0.5 * (trace.opacity ?? 1);
  return [...others, ...followed];
}

// What a chart does not show.
function noteOn(chart, parts) {
  const gaps = parts.reduce((sum, part) => sum + part.gaps, 0), values = chart.traces.flatMap((trace) => trace.y);
  return [
    !values.length && "Nothing is recorded for these choices.",
    gaps && `${whole(gaps)} not finite, drawn as gaps.`,
    chart.log && values.some((value) => value !== null && value <= 0) && "A log axis leaves out values of 0 or less.",
  ].filter(Boolean).join(" ");
}

const ruleAt = (x, line) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { width: 1, ...line } });

function draw(chart) {
  const { plot, data: { unit } } = chart, isNew = !chart.traces, task = chart.task ?? choice.task;
  const parts = chart.data.groups.filter((part) => part.task === task), range = zoomOf(unit);
  const axis = { gridcolor: themed("--grid"), zeroline: false, automargin: true };
  const scoredAt = chart.task !== undefined && unit === "step" && runs.length > 1 && tasks[task].step;
  chart.stale = false;
  chart.traces = tracesOf(parts, range);
  chart.rules = scoredAt ? [ruleAt(scoredAt, { color: themed("--faint"), dash: "dot" })] : [];
  chart.note.textContent = noteOn(chart, parts);
  Plotly.react(plot, chart.traces.map(({ tell, run, ...trace }) => trace), {
    width: plot.clientWidth, height: plot.clientHeight, margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: "closest",
    font: { family: themed("font-family"), size: 12, color: themed("--faint") }, shapes: [...chart.rules],
    // Under a finger, a drag belongs to the page. The fields above the charts zoom them there.
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, exponentformat: "SI", title: { text: unit, standoff: 4, font: { size: 12 } }, range, autorange: !range },
    yaxis: { ...axis, exponentformat: "e", fixedrange: true, type: chart.log ? "log" : "linear", minorloglabels: "complete" },
  }, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
  if (isNew) listen(chart);
}

function listen(chart) {
  const { plot, data: { unit } } = chart;
  const pointed = ({ points: [{ curveNumber, pointNumber }], event }) =>
    showTip(pointText(chart, chart.traces[curveNumber], pointNumber), event.clientX, event.clientY);
  plot.on("plotly_hover", pointed);
  plot.on("plotly_click", (click) => {
    const { run } = chart.traces[click.points[0].curveNumber];
    if (run && run !== choice.followed && choice.opened.has(run.group)) choose(() => follow(run));
    pointed(click);
  });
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
  Plotly.relayout(chart.plot, { shapes: [...chart.rules, ruleAt(trace.x[i], { color: trace.line.color })] });
  showTip(pointText(chart, trace, i), left + 40, top);
}
