// The page's sections, from top to bottom.
const cell = (row, tag, text = "") => add(add(row, tag), "div", text, "cell");
const matches = (text, search) => search.value.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));

function showHeader() {
  document.title = byId("title").textContent = page.title;
  for (const [text, health] of page.statuses) add(byId("status"), "li", text, `status ${health}`).title = text;
  for (const { id, dataset } of document.querySelectorAll("section:not([hidden])")) {
    add(document.querySelector("nav"), "a", dataset.name).href = `#${id}`;
  }
}

function showScores() {
  if (groups.length === 1) byId("question").textContent = "How well did it do?";
  for (const [name, value] of page.facts) {
    const fact = add(byId("facts"), "div");
    add(fact, "dt", name, "note");
    add(fact, "dd", value);
  }
  if (runs.length === 1 && runs[0].left_out) return; // its figures so far say all there is
  byId("verdict").textContent = page.verdict;
  for (const note of runs.length > 1 ? page.notes : page.notes.slice(0, 1)) add(byId("notes"), "p", note);
  if (runs.length > 1) showRanking();
}

function showRanking() {
  const head = add(add(byId("ranking"), "thead"), "tr"), body = add(byId("ranking"), "tbody");
  const ends = groups.flatMap(({ bar }) => bar).filter((value) => value !== null);
  const [least, most] = [Math.min(...ends), Math.max(...ends)], share = (value) => (100 * (value - least)) / (most - least);
  const drawn = groups.length > 1 && most > least, last = page.columns.length - 1;
  page.columns.forEach((name, i) => (add(head, "th", name).colSpan = i === last && drawn ? 2 : 1));
  const rows = groups.map(({ label, cells: [count, ...figures], bar: [low, centre, high] }, g) => {
    const row = add(body, "tr");
    addName(cell(row, "th"), g, label);
    const cells = ["", ...figures].map((text, i) => Object.assign(add(row, "td", text), { ariaDescription: page.columns[i + 1] }));
    cells.at(-1).className = "standing";
    const button = Object.assign(addButton(cells[0], count), { title: "Draw each of its runs" });
    toggle(button, () => choice.opened.has(g), () => flip(choice.opened, g));
    if (!drawn) return row;
    const track = add(add(row, "td", "", "range"), "div"), background = colour(g);
    if (low !== null) Object.assign(add(track, "i").style, { background, left: `${share(low)}%`, right: `${100 - share(high)}%` });
    if (centre !== null) Object.assign(add(track, "b").style, { background, left: `${share(centre)}%` });
    return row;
  });
  fold(rows, 15, (button) => byId("ranking").parentNode.after(button));
}

function showTasks() {
  const [names, ...rows] = page.task_table;
  Object.assign(byId("by-task"), { hidden: !names, open: rows.length <= 6 });
  if (!names) return;
  const head = add(add(byId("tasks"), "thead"), "tr"), body = add(byId("tasks"), "tbody");
  for (const name of names) cell(head, "th", name);
  for (const texts of rows) {
    const row = add(body, "tr");
    texts.forEach((text, i) => cell(row, i ? "td" : "th", text));
  }
}

function showReturns() {
  tasks.forEach((_, task) => {
    for (const data of page.returns.filter(({ groups }) => groups.some((part) => part.task === task))) {
      const { card } = addChart(byId("returns"), data, task);
      followers.push(() => (card.hidden = choice.alone && choice.followed.task !== task));
    }
  });
  byId("returns").classList.toggle("wide", [1, 2, 4].includes(byId("returns").children.length));
  if (!page.returns.length) add(byId("returns"), "p", "No training episode is recorded.", "card note");
  const hasMeans = [...page.returns, ...page.results].some(({ groups }) => groups.some(({ series }) => series.length > 1));
  byId("reading").textContent = [
    hasMeans && "A line is the mean of a configuration's runs, and is dashed where only some have values. "
      + "Its band is a 95% interval, cut to the lowest and highest run. A dotted run is in no mean.",
    runs.length > 1 && page.returns.some(({ unit }) => unit === "step") && tasks.some(({ step }) => step)
      && "The upright line marks the step of the scores.",
  ].filter(Boolean).join(" ");
}

const DETAILS = { error: "Traceback", nan: "Every key", stall: "Stacks" };

function showProblems() {
  const troubled = [...runs.filter((run) => run.health === "bad"), ...runs.filter((run) => run.health === "doubtful")];
  if (!troubled.length) add(byId("problems"), "p", "No. There was no error, kill, signal or stall, and no value that is not finite.");
  const parts = troubled.map((run) => {
    const part = add(byId("problems"), "div", "", "problem"), head = add(part, "div", "", "head");
    addName(add(head, "h3"), run.group, run.label);
    add(head, "span", run.ending, `status ${run.health}`);
    const list = add(part, "ul");
    const items = run.problems.map(({ kind, text, detail }) => {
      const item = add(list, "li", text);
      if (!detail) return item;
      const details = add(item, "details");
      add(details, "summary", DETAILS[kind], "note");
      add(details, "pre", detail).tabIndex = 0;
      return item;
    });
    fold(items.filter((_, i) => !run.problems[i].fatal), 6, (button) => part.append(button));
    return part;
  });
  fold(parts, 8, (button) => byId("problems").append(button));
}

const MARKS = {
  checkpoint: ["●", "checkpoint"], resume: ["▶\ufe0e", "resume"], interruption: ["◆", "signal"], kill: ["■", "kill"],
  stall: ["‖", "stall"], error: ["✕", "error"], nan: ["▲", "NaN or infinity"],
};

function addRun(run) {
  const row = add(byId("timeline"), "div", "", "run"), details = add(row, "details");
  const lane = add(details, "summary", "", "lane"), name = add(lane, "span", "", "name");
  addName(name, run.group, run.label);
  const figures = add(lane, "span", "", "figures note");
  add(figures, "span", run.status, `status ${run.health}`).after(" ");
  if (run.score !== null) add(figures, "strong", `score ${run.score}`, "score").after(run.left_out ? " (not counted), " : ", ");
  figures.append(`${whole(run.steps)} steps, ${run.duration}`);
  const table = add(add(details, "div", "", "summary"), "table");
  const fill = () => {
    for (const [label, text] of table.rows.length ? [] : run.rows) {
      const line = add(table, "tr");
      add(line, "th", label);
      add(line, "td", text, text.startsWith("  ") ? "code" : "");
    }
  };
  details.ontoggle = fill;
  if (runs.length === 1) details.open = true;
  else toggle(addButton(row, "Follow"), () => choice.followed === run, () => follow(choice.followed === run ? null : run));
  return { run, row, track: add(lane, "span", "", "track") };
}

function drawTrack({ run, track }, from, to) {
  const share = (step) => (100 * (step - from)) / (to - from || 1);
  track.replaceChildren();
  Object.assign(add(track, "i").style, { width: `${Math.max(0, Math.min(share(run.steps), 100))}%`, background: colour(run.group) });
  for (const [kind, step] of run.marks.filter(([, step]) => from <= step && step <= to)) {
    const mark = add(track, "b", MARKS[kind][0], kind);
    mark.style.left = `${share(step)}%`;
    mark.ariaHidden = true; // the summary and the list of problems say the same
    const here = () => run.marks.filter((other) => other[1] === step).slice(0, 8).map((other) => other[2]);
    mark.onmouseenter = (event) => showTip([`step ${whole(step)}`, ...here()].join("\n"), event.clientX, event.clientY);
    mark.onmouseleave = hideTip;
  }
}

function showRuns() {
  const used = new Set(runs.flatMap((run) => run.marks.map(([kind]) => kind))), search = byId("find-run");
  if (runs.length > 1) add(byId("marks"), "span", "Open a run for its summary.");
  else document.querySelector("#runs h2").textContent = "How did it go?";
  byId("runs").classList.toggle("single", runs.length === 1);
  for (const [kind, [sign, name]] of Object.entries(MARKS).filter(([kind]) => used.has(kind))) {
    add(add(byId("marks"), "span"), "b", sign, kind).after(` ${name}`);
  }
  const lanes = runs.map(addRun);
  const isWanted = (i) => !choice.hidden.has(runs[i].group) && matches(`${runs[i].label} ${runs[i].status}`, search);
  const refold = fold(lanes.map(({ row }) => row), 12, (button) => byId("timeline").after(button), isWanted, () => {
    const [from, to] = zoomOf("step") ?? [0, page.spans.step];
    byId("scale").replaceChildren();
    for (const step of [from, to]) add(byId("scale"), "span", `step ${whole(step)}`);
    for (const lane of lanes.filter(({ row }) => !row.hidden)) drawTrack(lane, from, to);
  });
  Object.assign(search, { hidden: runs.length <= 12, oninput: refold });
  followers.push(refold);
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
    let count = 0;
    for (const [details, members] of shown) {
      for (const { card, data } of members) card.hidden = !matches(data.key, target);
      const found = members.filter(({ card }) => !card.hidden).length;
      Object.assign(details, { hidden: !found, open: true });
      count += found;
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
  groups.forEach(({ label }, g) => addName(cell(head, "th"), g, label));
  for (const { key, differs, cells } of page.config) {
    const row = add(body, "tr", "", differs ? "differs" : "");
    cell(row, "th", key);
    for (const [text, ...changes] of cells) {
      const holder = cell(row, "td", text);
      for (const change of changes) add(holder, "p", change, "change");
    }
  }
}

showScores();
showTasks();
showControls();
showReturns();
showProblems();
showRuns();
showRollouts();
showMetrics();
showConfig();
showHeader(); // last, since it links the sections that are not hidden
choose(() => {});
