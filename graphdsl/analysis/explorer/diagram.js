// Draws the open boxes. Graphviz placed each box's nodes as if all were folded, so a box that
// opens pushes aside what is in its row, and makes the row taller.

const svg = document.getElementById("diagram");
const view = document.getElementById("view");
const camera = { x: 0, y: 0, zoom: 1 };
const GAP = 26, PADDING = 14, HEADING = 30, PORT = 20, LINE = 15, LEGIBLE = 0.6;

function shape(tag, attributes, parent) {
  const made = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  parent.append(made);
  return made;
}

/** Gives the box its size, and each of its nodes a size and a place in it. */
function measure(box) {
  const rows = (box.rows = []);
  for (const node of box.nodes) {
    const inner = boxes[node.box];
    const lines = node.lines.length + (inner || timeOf(node.ops ?? []) ? 1 : 0);
    if (inner?.isOpen) measure(inner);
    node.w = inner?.isOpen ? Math.max(inner.w, node.width + 14) : node.width;
    node.h = inner?.isOpen ? inner.h : "port" in node ? PORT : lines * LINE + (inner ? 16 : 10);
    const row = (rows[node.row] ??= { h: 0, grown: [] });
    row.h = Math.max(row.h, node.h);
    if (node.w > node.width) row.grown.push(node);
  }
  let y = box.parent ? HEADING : PADDING, left = Infinity, right = -Infinity;
  const include = (x, width) => {
    left = Math.min(left, x - width / 2);
    right = Math.max(right, x + width / 2);
  };
  for (const row of rows) {
    row.y = y;
    y += row.h + GAP;
  }
  for (const node of box.nodes) include(pushed(rows[node.row], node.x), node.w);
  for (const [a, b, , route] of box.edges) {
    const top = Math.min(box.nodes[a].row, box.nodes[b].row);
    route?.forEach((x, i) => include(pushed(rows[top + 1 + i], x), 0));
  }
  if (!rows.length) include(0, 0);
  Object.assign(box, { shift: PADDING - left, w: right - left + 2 * PADDING, h: y - GAP + PADDING });
  for (const node of box.nodes) {
    const row = rows[node.row];
    node.left = pushed(row, node.x) + box.shift - node.w / 2;
    node.top = row.y + (row.h - node.h) / 2;
  }
}

function pushed(row, x) {
  return row.grown.reduce((sum, n) => sum + (Math.sign(x - n.x) * (n.w - n.width)) / 2, x);
}

function edgePath(box, source, target, route) {
  const [upper, lower] = source.row <= target.row ? [source, target] : [target, source];
  const crossings = (route ?? []).map((x, i) => {
    const row = box.rows[upper.row + 1 + i];
    return [pushed(row, x) + box.shift, row.y, row.y + row.h];
  });
  const middle = (node) => node.left + node.w / 2;
  const lean = (node, x) => middle(node) + 0.35 * node.w * Math.tanh((x - middle(node)) / 400);
  const from = lean(upper, crossings[0]?.[0] ?? middle(lower));
  const to = lean(lower, crossings.at(-1)?.[0] ?? middle(upper));
  const first = box.rows[upper.row];
  let [x, y] = [from, first.y + first.h];
  let path = `M${x} ${upper.top + upper.h}V${y}`;
  for (const [next, top, bottom] of [...crossings, [to, box.rows[lower.row].y, lower.top]]) {
    path += `C${x} ${(y + top) / 2} ${next} ${(y + top) / 2} ${next} ${top}V${bottom}`;
    [x, y] = [next, bottom];
  }
  const [tipX, tipY, back] = target === lower ? [x, y, -5] : [from, upper.top + upper.h, 5];
  return `${path}M${tipX - 3} ${tipY + back}L${tipX} ${tipY}L${tipX + 3} ${tipY + back}`;
}

function classesOf(node) {
  if ("port" in node) return ["port"];
  const own = node.ops, type = ops[node.op]?.type, changes = own.map((op) => op.change?.[0]);
  if (boxes[node.box]?.isOpen) return around(boxes[node.box]).length % 2 ? ["open"] : ["open", "even"];
  return [
    "box" in node && "folded",
    (type === "Placeholder" || type === "Parameter") && "input",
    type === "Variable" && "state",
    changes.some(Boolean) && (changes.every((each) => each === "added") ? "added" : "changed"),
    own.some((op) => op.fault) && "fault",
    own.some((op) => state.found.has(op)) && "found",
    own.includes(ops[state.chosen]) && "chosen",
  ].filter(Boolean);
}

function drawBox(box, parent) {
  const classes = box.nodes.map(classesOf);
  for (const [a, b, carries, route] of box.edges) {
    const isChosen = classes[a].includes("chosen") || classes[b].includes("chosen");
    const look = ["edge", !carries && "control", !route && "unrouted", isChosen && "chosen"];
    const d = edgePath(box, box.nodes[a], box.nodes[b], route);
    shape("path", { d, class: look.filter(Boolean).join(" ") }, parent);
  }
  const slowest = Math.max(0, ...box.nodes.map((node) => timeOf(node.ops ?? [])));
  box.nodes.forEach((node, i) => drawNode(node, classes[i], slowest, parent));
}

function drawNode(node, classes, slowest, parent) {
  const inner = boxes[node.box], op = ops[node.op] ?? ops[node.port];
  const seconds = timeOf(node.ops ?? []);
  const name = inner?.label ?? op?.name ?? node.lines[0];
  const group = shape("g", {
    class: ["node", ...classes].join(" "),
    transform: `translate(${node.left} ${node.top})`,
    "aria-label": name, role: "button", tabindex: 0,
  }, parent);
  group.node = node;
  node.group = group;
  if (seconds) group.style.setProperty("--heat", `hsl(28 100% ${97 - (35 * seconds) / slowest}%)`);
  else group.style.setProperty("--heat", "initial");
  const frame = shape("rect", { width: node.w, height: node.h, rx: op && node.ops ? 5 : 10 }, group);
  shape("title", {}, frame).textContent = name;
  if (inner?.isOpen) {
    shape("text", { x: 10, y: 19, class: "name heading" }, group).textContent = `− ${node.lines[0]}`;
    drawBox(inner, shape("g", { transform: `translate(${(node.w - inner.w) / 2} 0)` }, group));
    return;
  }
  const caption = [inner && counted(inner.ops.length, "op"), seconds && duration(seconds)];
  const lines = [...node.lines, caption.filter(Boolean).join(" · ")].filter(Boolean);
  lines.forEach((line, i) => {
    const y = node.h / 2 + 4 + (i - (lines.length - 1) / 2) * LINE;
    const look = i === 0 && node.ops ? "name" : "";
    shape("text", { x: node.w / 2, y, class: look }, group).textContent = inner && !i ? `+ ${line}` : line;
  });
}

function drawDiagram() {
  const focused = document.activeElement?.node;
  measure(boxes[0]);
  view.replaceChildren();
  drawBox(boxes[0], view);
  focused?.group.focus({ preventScroll: true });
}

/** Where an op or a box is, in the coordinates of the outermost box. */
function boundsOf(member) {
  if (!member.parent) return { x: 0, y: 0, w: member.w, h: member.h };
  const bounds = { x: member.node.left, y: member.node.top, w: member.node.w, h: member.node.h };
  for (const { node, w } of around(member).slice(0, -1)) {
    bounds.x += node.left + (node.w - w) / 2;
    bounds.y += node.top;
  }
  return bounds;
}

function moveCamera(x, y, zoom = camera.zoom) {
  Object.assign(camera, { x, y, zoom });
  view.setAttribute("transform", `translate(${x} ${y}) scale(${zoom})`);
}

/** Shows all of something, or its top if that would need a zoom below `least`. */
function fit(member, least) {
  const { x, y, w, h } = boundsOf(member), { width, height } = svg.getBoundingClientRect();
  const zoom = Math.min(1, Math.max(least, Math.min((width - 20) / w, (height - 20) / h)));
  const middle = member.nodes?.length && w * zoom > width ? firstOf(member) : x + w / 2;
  moveCamera(width / 2 - middle * zoom, Math.max(10, (height - h * zoom) / 2) - y * zoom, zoom);
}

function firstOf(box) {
  const node = box.nodes.find((each) => each.ops) ?? box.nodes[0];
  return boundsOf(box).x + node.left + node.w / 2;
}

function isInView(member) {
  const { x, y, w, h } = boundsOf(member), { width, height } = svg.getBoundingClientRect();
  const left = camera.x + x * camera.zoom, top = camera.y + y * camera.zoom;
  return left >= 0 && top >= 0 && left + w * camera.zoom <= width && top + h * camera.zoom <= height;
}

/** Opens or closes a box, whose top stays where it is on the screen if the box fits there. */
function toggle(box) {
  const before = boundsOf(box);
  box.isOpen = !box.isOpen;
  drawDiagram();
  const after = boundsOf(box), across = before.x + before.w / 2 - after.x - after.w / 2;
  moveCamera(camera.x + across * camera.zoom, camera.y + (before.y - after.y) * camera.zoom);
  if (!isInView(box)) fit(box, Math.min(camera.zoom, LEGIBLE + 0.15));
}

function reveal(op) {
  const wasFolded = around(op).some((box) => box.parent && !box.isOpen);
  for (const box of around(op)) box.isOpen = true;
  drawDiagram();
  if (wasFolded || !isInView(op)) {
    const { x, y, w, h } = boundsOf(op), { width, height } = svg.getBoundingClientRect();
    const zoom = Math.max(camera.zoom, LEGIBLE + 0.25);
    moveCamera(width / 2 - (x + w / 2) * zoom, height / 2 - (y + h / 2) * zoom, zoom);
  }
}

/** Opens the boxes down to `depth`, and any that is alone in an open one. */
function foldTo(depth) {
  for (const box of boxes) {
    const isAlone = box.parent?.isOpen && box.parent.nodes.filter((n) => n.ops).length === 1;
    box.isOpen = !box.parent || around(box).length < depth || isAlone;
  }
  drawDiagram();
  fit(boxes[0], LEGIBLE);
}

/** Pans on a drag, zooms on the wheel, and calls `activate` with a node that is clicked. */
function watchDiagram(activate) {
  let drag = null;
  svg.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, y: event.clientY, from: { ...camera }, hasMoved: false };
  });
  addEventListener("pointermove", (event) => {
    if (!drag || !event.buttons) return;
    const dx = event.clientX - drag.x, dy = event.clientY - drag.y;
    drag.hasMoved ||= Math.hypot(dx, dy) > 4;
    if (drag.hasMoved) moveCamera(drag.from.x + dx, drag.from.y + dy);
  });
  addEventListener("click", (event) => {
    const node = event.target.closest?.(".node")?.node;
    if (node && !drag?.hasMoved) activate(node);
    drag = null;
  });
  svg.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.node) activate(event.target.node);
  });
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = svg.getBoundingClientRect();
    const x = event.clientX - left, y = event.clientY - top;
    const zoom = Math.min(3, Math.max(0.01, camera.zoom * Math.exp(-event.deltaY / 500)));
    const factor = zoom / camera.zoom;
    moveCamera(x - (x - camera.x) * factor, y - (y - camera.y) * factor, zoom);
  }, { passive: false });
}
