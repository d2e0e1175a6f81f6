// The page's data, the reader's choices, and what every section is built from.
const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("data").textContent);
const { runs, groups, tasks } = page;

const PALETTE = ["#2f74e0", "#e8770f", "#14a077", "#c04fc4", "#d9444a", "#a08c14", "#19a3c4", "#8464e8"];
const colour = (g) => PALETTE[g] ?? `hsl(${Math.round(g * 137.508) % 360}, ${40 + (g % 3) * 15}%, ${42 + (g % 2) * 16}%)`;
const themed = (property) => getComputedStyle(document.body).getPropertyValue(property);
const whole = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
const precise = (value) => (Math.abs(value) >= 1e5 && Math.abs(value) < 1e15 ? whole(value) : `${+value.toPrecision(6)}`);
const flip = (set, member) => set.delete(member) || set.add(member);

// Text from a trace enters the page as text nodes alone. Plotly is given none, as it reads tags.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}
const addButton = (parent, text, className) => Object.assign(add(parent, "button", text, className), { type: "button" });
function addName(parent, g, label) {
  add(parent, "span", "", "swatch").style.background = colour(g);
  parent.append(label);
}

// Show the first `size` of the wanted nodes, and `place` a button for more. Return what does so again.
function fold(nodes, size, place, isWanted = () => true, after = () => {}) {
  const button = addButton(new DocumentFragment(), "", "more");
  const refold = () => {
    let count = 0;
    nodes.forEach((node, i) => (node.hidden = !isWanted(i) || ++count > size));
    Object.assign(button, { hidden: count <= size, textContent: `Show ${whole(count - size)} more` });
    after();
  };
  button.onclick = () => ((size = Infinity), refold());
  if (nodes.length > size) place(button);
  refold();
  return refold;
}

// A zoom is [from, to] for each unit, and either may be null.
const choice = { hidden: new Set(), opened: new Set(), followed: null, alone: false, task: 0, smoothing: 0, zoom: {} };
const followers = [];

function zoomOf(unit) {
  const [from, to] = choice.zoom[unit] ?? [];
  return choice.zoom[unit] && [from ?? 0, to ?? page.spans[unit]];
}

function follow(run) {
  choice.followed = run;
  if (run) choice.task = run.task;
  else choice.alone = false;
}

// Make a change, and let everything follow it. What the reader is looking at stays where it is.
function choose(change) {
  const places = placesInSight();
  change();
  hideTip();
  for (const follower of followers) follower();
  document.body.style.setProperty("--controls", `${byId("controls").offsetHeight}px`);
  const kept = places.find(([node]) => node.offsetHeight);
  if (kept) scrollBy(0, kept[0].getBoundingClientRect().top - kept[1]);
}

// The parts that are on the screen and their heights there, or none while the controls are in their own place.
function placesInSight() {
  const { top, bottom } = byId("controls").getBoundingClientRect();
  if (top > 0) return [];
  const parts = [...document.querySelectorAll("#controls ~ * :is(h2, .card, .run)")];
  const boxes = parts.map((node) => [node, node.getBoundingClientRect()]).filter(([, box]) => box.bottom > bottom && box.top < innerHeight);
  const rank = ([node, box]) => (node.contains(document.activeElement) && !node.querySelector(".run") ? 0 : box.top >= bottom ? 1 : 2);
  return boxes.sort((one, other) => rank(one) - rank(other)).map(([node, box]) => [node, box.top]);
}

function toggle(button, isOn, change) {
  button.onclick = () => choose(change);
  followers.push(() => button.setAttribute("aria-pressed", isOn()));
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
