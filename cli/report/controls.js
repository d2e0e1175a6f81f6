// The controls that stay at the top of the window.
function showControls() {
  byId("controls").onsubmit = (event) => event.preventDefault();
  const unfold = byId("unfold");
  unfold.onclick = () => choose(() => (unfold.ariaExpanded = unfold.ariaExpanded !== "true"));
  followers.push(() => unfold.classList.toggle("used", Boolean(choice.followed || Object.keys(choice.zoom).length)));
  showLegend();
  showRunChoices();
  showZoom();
  byId("smoothing").onchange = ({ target }) => choose(() => (choice.smoothing = +target.value));
  choice.smoothing = +byId("smoothing").value;
}

// It shows as many configurations as fit in a few rows, and says how many more there are.
function showLegend() {
  const legend = byId("legend");
  const entries = groups.map(({ label }, g) => {
    const button = Object.assign(addButton(legend, ""), { title: label });
    addName(button, g, label);
    toggle(button, () => !choice.hidden.has(g), () => flip(choice.hidden, g));
    return button;
  });
  const all = Object.assign(addButton(legend, "Hide all", "more"), { id: "all" });
  const more = Object.assign(addButton(legend, "", "more"), { id: "more" });
  all.onclick = () => choose(() => (choice.hidden = new Set(choice.hidden.size ? [] : groups.keys())));
  more.onclick = () => choose(() => legend.classList.toggle("whole"));
  followers.push(() => {
    const isWhole = legend.classList.contains("whole"), rows = byId("unfold").offsetWidth ? 2 : 3;
    const fits = (button) => button.offsetTop - entries[0].offsetTop < rows * entries[0].offsetHeight;
    for (const entry of entries) entry.hidden = false;
    Object.assign(all, { hidden: groups.length < 4, textContent: choice.hidden.size ? "Show all" : "Hide all" });
    Object.assign(more, { hidden: !isWhole, textContent: "Fewer" });
    if (isWhole || fits(all.hidden ? entries.at(-1) : all)) return;
    let shown = entries.filter(fits).length + 1;
    [all.hidden, more.hidden] = [true, false];
    do {
      for (const entry of entries.slice(--shown)) entry.hidden = true;
      more.textContent = shown < entries.length ? `and ${whole(entries.length - shown)} more` : "…";
    } while (shown > 1 && !fits(more));
  });
}

function showRunChoices() {
  const [seeds, followed, alone, task] = ["seeds", "follow", "alone", "task"].map(byId);
  runs.forEach(({ label }, i) => followed.add(new Option(label, i)));
  tasks.forEach(({ name }, i) => task.add(new Option(name, i)));
  seeds.parentNode.hidden = runs.length === groups.length;
  byId("following").hidden = runs.length === 1;
  task.parentNode.hidden = tasks.length === 1 || !page.results.length;
  seeds.onchange = () => choose(() => (choice.opened = new Set(seeds.checked ? groups.keys() : [])));
  followed.onchange = () => choose(() => follow(runs[followed.value] ?? null));
  alone.onchange = () => choose(() => (choice.alone = alone.checked));
  task.onchange = () => choose(() => (choice.task = +task.value));
  followers.push(() => {
    seeds.checked = choice.opened.size === groups.length;
    followed.value = choice.followed ? runs.indexOf(choice.followed) : "";
    Object.assign(alone, { checked: choice.alone, disabled: !choice.followed });
    task.value = choice.task;
  });
}

// Read a number as the page writes one: 5000, 5,000, 5k or 1.5M. Nothing is null, and the rest NaN.
function parsed(text) {
  if (!text.trim()) return null;
  const [, digits, suffix] = /^(.*?)([kMG]?)$/i.exec(text.replace(/\s|[,_](?=\d{3}(?!\d))/g, ""));
  return Number(digits || NaN) * ({ k: 1e3, m: 1e6, g: 1e9 }[suffix.toLowerCase()] ?? 1);
}

function showZoom() {
  const { unit } = page, fields = [byId("from"), byId("to")], end = page.spans[unit] ?? 0;
  let written; // the zoom that the fields show; any other replaces what was typed
  const complain = (why) => {
    byId("wrong").textContent = why;
    for (const field of fields) field.ariaInvalid = Boolean(why);
  };
  const wrongWith = ([from, to]) => {
    if ([from, to].some((value) => value !== null && !Number.isFinite(value))) return "Not zoomed: give numbers, such as 5000 or 1.5M.";
    if (from !== null && to !== null && from >= to) return `Not zoomed: ${whole(from)} is not before ${whole(to)}.`;
    return from >= end || (to ?? end) <= 0 ? `Not zoomed: the ${unit}s go from 0 to ${whole(end)}.` : "";
  };
  byId("unit").textContent = `From ${unit}`;
  byId("unzoom").onclick = () => choose(() => ([choice.zoom, written] = [{}, null]));
  fields[0].onchange = fields[1].onchange = () => choose(() => {
    const range = fields.map(({ value }) => parsed(value));
    complain(wrongWith(range));
    if (wrongWith(range)) return;
    if (range.every((value) => value === null)) delete choice.zoom[unit];
    else choice.zoom[unit] = range;
    written = choice.zoom[unit];
  });
  followers.push(() => {
    if (written !== choice.zoom[unit]) {
      written = choice.zoom[unit];
      fields.forEach((field, i) => (field.value = written?.[i] ?? ""));
      complain("");
    }
    byId("unzoom").disabled = !Object.keys(choice.zoom).length && !byId("wrong").textContent;
  });
}
