// The section on rollouts. A model's text enters as text nodes alone, like all other.
function addRollout(parent, { name, facts, turns }) {
  const card = add(parent, "article", "", "card rollout");
  add(card, "h4", name);
  add(card, "p", facts, "note facts");
  const talk = Object.assign(add(card, "div", "", "talk"), { tabIndex: 0, role: "region", ariaLabel: `${name}: ${facts}` });
  for (const [role, text] of turns) {
    const turn = add(talk, "div", "", role === "assistant" ? "turn model" : "turn");
    add(turn, "div", role, "note role");
    add(turn, "div", text, "said");
  }
}

function drawRollouts({ note, periods, failures }) {
  const holder = byId("conversations");
  holder.replaceChildren();
  if (note) add(holder, "p", note, "card note");
  for (const { name, task, rollouts } of periods) {
    const period = add(holder, "div", "", "period");
    add(period, "h3", name);
    if (task !== null) add(period, "p", `Task: ${task}`, "note task");
    const grid = add(period, "div", "", "grid wide");
    for (const rollout of rollouts) addRollout(grid, rollout);
  }
  if (!failures.length) return;
  const table = add(add(holder, "div", "", "card failures"), "table");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  for (const name of ["Failed with", "Count", "Latest error"]) add(head, "th", name);
  for (const texts of failures) {
    const row = add(body, "tr");
    for (const text of texts) add(row, "td", text);
  }
}

function showRollouts() {
  const { runs: shown, more } = page.rollouts, select = byId("rollouts-of");
  byId("rollouts").hidden = !shown.length;
  if (!shown.length) return;
  for (const { label } of shown) add(select, "option", label);
  select.parentNode.hidden = runs.length === 1;
  select.onchange = () => drawRollouts(shown[select.selectedIndex]);
  select.onchange();
  const others = more ? `, and those of ${whole(more)} more run(s)` : "";
  byId("all-rollouts").textContent = `rlbus rollouts prints them all, uncut${others}.`;
}
