// The page's sections, from top to bottom.
const flip = (set, member) => set.delete(member) || set.add(member);
const cell = (row, tag, text = "") => add(add(row, tag), "div", text, "cell");

function toggle(button, isOn, change) {
  button.type = "button";
  button.onclick = () => choose(change);
  followers.push(() => button.setAttribute("aria-pressed", isOn()));
}

function showHeader() {
  document.title = byId("title").textContent = page.title;
  for (const [text, health] of page.statuses) add(byId("status"), "li", text, `status ${health}`);
}

function showRanking() {
  if (groups.length === 1) byId("question").textContent = "How well did it do?";
  byId("verdict").textContent = page.verdict;
  for (const note of page.notes) add(byId("notes"), "p", note);
  const head = add(add(byId("ranking"), "thead"), "tr"), body = add(byId("ranking"), "tbody");
  const ends = groups.flatMap(({ low, mean, high }) => [low, mean, high]).filter((value) => value !== null);
  const [least, most] = [Math.min(...ends), Math.max(...ends)], share = (value) => (100 * (value - least)) / (most - least);
  const drawn = groups.length > 1 && most > least;
  page.columns.forEach((name, i) => (add(head, "th", name).colSpan = i === 3 && drawn ? 2 : 1));
  groups.forEach(({ label, cells: [count, ...figures], low, mean, high }, g) => {
    const row = add(body, "tr"), name = cell(row, "th");
    swatch(name, g);
    name.append(label);
    const button = Object.assign(add(add(row, "td"), "button", count), { title: "Draw each of its runs" });
    toggle(button, () => choice.opened.has(g), () => flip(choice.opened, g));
    const cells = figures.map((text) => add(row, "td", text));
    if (!drawn) return;
    const range = add(row, "td", "", "range"), track = add(range, "div"), background = colour(g);
    cells[1].after(range);
    if (low !== null) Object.assign(add(track, "i").style, { background, left: `${share(low)}%`, right: `${100 - share(high)}%` });
    if (mean !== null) Object.assign(add(track, "b").style, { background, left: `${share(mean)}%` });
  });
}

function showControls() {
  const unit = page.unit, [from, to] = [byId("from"), byId("to")];
  groups.forEach(({ label }, g) => {
    const button = add(byId("legend"), "button");
    swatch(button, g);
    button.append(label);
    toggle(button, () => !choice.hidden.has(g), () => flip(choice.hidden, g));
  });
  byId("unit").textContent = `From ${unit}`;
  byId("controls").onsubmit = (event) => event.preventDefault();
  byId("seeds").parentNode.hidden = runs.length === groups.length;
  byId("seeds").onchange = ({ target }) => choose(() => (choice.opened = new Set(target.checked ? groups.keys() : [])));
  byId("smoothing").onchange = () => choose(() => (choice.smoothing = +byId("smoothing").value));
  byId("unzoom").onclick = () => choose(() => (choice.zoom = {}));
  from.onchange = to.onchange = () => {
    const range = [+(from.value || 0), +(to.value || page.spans[unit])];
    if (range[0] < range[1]) choose(() => (choice.zoom[unit] = range));
  };
  followers.push(() => {
    [from.value, to.value] = choice.zoom[unit] ?? ["", ""];
    byId("unzoom").disabled = !Object.keys(choice.zoom).length;
    byId("seeds").checked = choice.opened.size === groups.length;
  });
  choice.smoothing = +byId("smoothing").value;
}

function showReturns() {
  for (const data of page.returns) addChart(byId("returns"), data);
  if (!page.returns.length) add(byId("returns"), "p", "No training episode is recorded.", "card note");
  if (runs.length > groups.length) {
    byId("reading").textContent = "A line is the mean of a configuration's runs, and its band a 95% interval. "
      + "It is dashed where only some of them have values. A dotted run is in no mean.";
  }
}

function addName(parent, run, tag) {
  swatch(parent, run.group);
  add(parent, tag, run.label);
}

function showProblems() {
  const troubled = runs.filter((run) => run.problems.length || run.health !== "good");
  if (!troubled.length) add(byId("problems"), "p", "No. There was no error, no kill and no value that is not finite.");
  for (const run of troubled) {
    const part = add(byId("problems"), "div", "", "problem"), head = add(part, "div", "", "head");
    addName(add(head, "h3"), run, "span");
    add(head, "span", run.ending, `status ${run.health}`);
    const list = add(part, "ul");
    for (const [text, traceback] of run.problems) {
      const item = add(list, "li", text);
      if (!traceback) continue;
      const details = add(item, "details");
      add(details, "summary", "Traceback", "note");
      add(details, "pre", traceback).tabIndex = 0;
    }
  }
}

const MARKS = { checkpoint: ["●", "checkpoint"], resume: ["▶", "resume"], kill: ["■", "kill"], error: ["✕", "error"], nan: ["▲", "NaN or infinity"] };

function showTimeline() {
  for (const [kind, [sign, name]] of Object.entries(MARKS)) {
    const key = add(byId("marks"), "span");
    add(key, "b", sign, kind);
    key.append(` ${name}`);
  }
  const tracks = runs.map((run) => {
    const details = add(byId("timeline"), "details"), lane = add(details, "summary", "", "lane"), name = add(lane, "span");
    addName(add(name, "span"), run, "span");
    add(name, "span", run.status, `status ${run.health}`);
    const table = add(add(details, "div", "", "summary"), "table");
    for (const [label, text] of run.rows) {
      const row = add(table, "tr");
      add(row, "th", label);
      add(row, "td", text);
    }
    return add(lane, "span", "", "track");
  });
  followers.push(() => {
    const [from, to] = choice.zoom.step ?? [0, page.spans.step], share = (step) => (100 * (step - from)) / (to - from || 1);
    byId("scale").replaceChildren();
    for (const step of [from, to]) add(byId("scale"), "span", `step ${whole(step)}`);
    runs.forEach((run, i) => {
      tracks[i].closest("details").hidden = choice.hidden.has(run.group);
      tracks[i].replaceChildren();
      const width = `${Math.max(0, Math.min(share(run.steps), 100))}%`;
      Object.assign(add(tracks[i], "i").style, { width, background: colour(run.group) });
      for (const [kind, step] of run.marks.filter(([, step]) => from <= step && step <= to)) {
        const mark = add(tracks[i], "b", MARKS[kind][0], kind);
        mark.style.left = `${share(step)}%`;
        mark.ariaHidden = true; // the summary and the list of problems say the same
        const here = () => run.marks.filter((other) => other[1] === step).slice(0, 8).map((other) => other[2]);
        mark.onmouseenter = (event) => showTip([`step ${whole(step)}`, ...here()].join("\n"), event.clientX, event.clientY);
        mark.onmouseleave = hideTip;
      }
    });
  });
}

function showMetrics() {
  const sections = new Map([["", []]]); // the keys with no prefix come first
  for (const data of page.results) {
    const prefix = data.key.includes("/") ? data.key.slice(0, data.key.indexOf("/") + 1) : "";
    sections.set(prefix, sections.get(prefix) ?? []).get(prefix).push(data);
  }
  const shown = [...sections].filter(([, members]) => members.length).map(([prefix, members]) => {
    const details = Object.assign(add(byId("results"), "details"), { open: true, ontoggle: drawVisible });
    add(details, "summary", `${prefix || "Results"} (${members.length})`);
    const grid = add(details, "div", "", "grid");
    return [details, members.map((data) => addChart(grid, data))];
  });
  const undrawn = page.uncharted ? ` ${page.uncharted} more are not drawn; rlbus export has them all.` : "";
  byId("found").textContent = page.results.length ? undrawn : "No numeric result is recorded.";
  byId("search").hidden = !page.results.length;
  byId("search").oninput = ({ target }) => {
    const words = target.value.toLowerCase().split(/\s+/);
    let count = 0;
    for (const [details, members] of shown) {
      for (const { card, data } of members) card.hidden = !words.every((word) => data.key.toLowerCase().includes(word));
      const matches = members.filter(({ card }) => !card.hidden).length;
      Object.assign(details, { hidden: !matches, open: true });
      count += matches;
    }
    byId("found").textContent = `${count} of ${page.results.length} metrics.${undrawn}`;
    drawVisible();
  };
}

function showConfig() {
  const table = byId("config");
  if (!page.config.length) return table.replaceWith("None is recorded.");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  add(head, "th", "Key");
  groups.forEach(({ label }, g) => {
    const name = cell(head, "th");
    swatch(name, g);
    name.append(label);
  });
  for (const { key, differs, cells } of page.config) {
    const row = add(body, "tr", "", differs ? "differs" : "");
    cell(row, "th", key);
    for (const [text, ...changes] of cells) {
      const holder = cell(row, "td", text);
      for (const change of changes) add(holder, "p", change, "change");
    }
  }
}

showHeader();
showRanking();
showControls();
showReturns();
showProblems();
showTimeline();
showMetrics();
showConfig();
choose(() => {});
