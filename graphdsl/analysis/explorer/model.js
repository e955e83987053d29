// The graph's data, and what follows from it. A user's text reaches the page only as textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const { ops, boxes } = data;
const state = { chosen: null, found: new Set() };

ops.forEach((op, id) => Object.assign(op, { id, consumers: new Set() }));
for (const op of ops) {
  for (const [, producer] of op.inputs ?? []) opAt(producer)?.consumers.add(op);
}

for (const box of boxes) {
  box.ops = [];
  for (const node of box.nodes) {
    if ("box" in node) Object.assign(boxes[node.box], { parent: box, node });
    if ("op" in node) Object.assign(ops[node.op], { parent: box, node });
  }
}
for (const [constant, reader] of Object.entries(data.readers)) {
  Object.assign(ops[constant], { parent: ops[reader].parent, node: ops[reader].node });
}
for (const op of ops) {
  (op.node.ops ??= []).push(op);
  for (const box of around(op)) box.ops.push(op);
}
for (const box of boxes.slice(1)) box.node.ops = box.ops;

/** An op that the page shows is referred to by its number, and any other by its name. */
function opAt(reference) {
  return typeof reference === "number" ? ops[reference] : undefined;
}

/** The boxes that hold an op or a box, innermost first. */
function around(member) {
  const found = [];
  for (let box = member.parent; box; box = box.parent) found.push(box);
  return found;
}

function timeOf(some) {
  return some.reduce((sum, op) => sum + (op.seconds ?? 0), 0);
}

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${(seconds * scale).toFixed(seconds * scale < 10 ? 2 : 1)} ${unit}`;
}

function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
