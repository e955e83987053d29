// Ties the diagram, the panes and the panel together.

const searchField = document.getElementById("search");
const panes = Object.keys(data.panes).map((name) => new Pane(name, choose));

/** Chooses an op by its number, or none. The pane that was clicked does not scroll. */
function choose(id, clickedPane) {
  state.chosen = id;
  if (id === null) drawDiagram();
  else reveal(ops[id]);
  if (id === null) showOverview();
  else showOp(ops[id]);
  panel.scrollTop = 0;
  for (const pane of panes) pane.follow(pane === clickedPane);
}

/** Finds the ops that have every word in a name or in their type. Exact matches come first. */
function search() {
  const query = searchField.value.trim().toLowerCase(), words = query.split(/\s+/);
  const textsOf = (op) => [op.name, op.type, ...(op.aliases ?? [])].map((text) => text.toLowerCase());
  const has = (op) => words.every((word) => textsOf(op).some((text) => text.includes(word)));
  const rank = (op) => (textsOf(op)[0] === query ? 0 : textsOf(op).includes(query) ? 1 : 2);
  const found = query ? ops.filter(has).sort((a, b) => rank(a) - rank(b)) : [];
  state.found = new Set(found);
  drawDiagram();
  if (query) showFound(found);
  else choose(state.chosen);
  return found;
}

watchDiagram((node) => {
  if ("box" in node) toggle(boxes[node.box]);
  else if ((node.op ?? node.port) !== null) choose(node.op ?? node.port);
});
panel.addEventListener("click", ({ target }) => "opId" in target && choose(target.opId));
searchField.addEventListener("input", search);
searchField.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  const found = search(), next = found[(found.indexOf(ops[state.chosen]) + 1) % found.length];
  if (next) choose(next.id);
});
document.getElementById("overview").addEventListener("click", () => choose(null));
document.getElementById("fold").addEventListener("click", () => foldTo(1));
document.getElementById("fit").addEventListener("click", () => fit(boxes[0], 0));

foldTo(data.depth ?? 1);
choose(null);
