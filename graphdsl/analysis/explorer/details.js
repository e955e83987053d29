// The side panel: one op, the results of a search, or an overview.

const panel = document.getElementById("details");
const MOST_LISTED = 200;

/** A link to an op. One in `scope` goes by its name within that. */
function link(reference, suffix = "", scope = "") {
  const op = opAt(reference);
  if (!op) return reference + suffix;
  const name = scope && op.name.startsWith(scope) ? `./${op.name.slice(scope.length)}` : op.name;
  return Object.assign(element("button", "", name + suffix), { opId: op.id, title: op.name });
}

const faint = (text) => element("span", "", text);
const item = (...parts) => element("li", "", ...parts);

/** A heading and its list, which `describe` makes from each of the first entries. */
function listed(heading, entries, describe) {
  if (!entries?.length) return [];
  const items = entries.slice(0, MOST_LISTED).flatMap((entry, i) => describe(entry, i));
  if (entries.length > MOST_LISTED) items.push(item(faint(`and ${entries.length - MOST_LISTED} more`)));
  return [element("h3", "", heading), element("ul", "", ...items)];
}

const plain = (text) => item(text);
const withType = (op) => item(link(op.id), faint(` ${op.type}`));

function showOp(op) {
  const near = (reference, suffix) => link(reference, suffix, op.name.replace(/[^/]*$/, ""));
  const result = ([type, sizes], index) => [
    item(op.outputs.length > 1 ? `${index}: ${type}` : type),
    ...sizes.map(([size, origin, axis]) => {
      const from = origin === op.id ? [faint(" starts here")] : [faint(` from axis ${axis} of `), near(origin)];
      return element("li", "sub", size, ...from);
    }),
  ];
  const operand = ([field, producer, index, type]) => item(
    faint(`${field} = `), near(producer, index ? `:${index}` : ""),
    faint(` ${type ?? ops[producer].outputs[index][0]}`),
  );
  const facts = [op.type, op.place, op.seconds && duration(op.seconds), op.change?.[0]];
  panel.replaceChildren(
    element("h2", "", op.name),
    element("p", "", facts.filter(Boolean).join(" · ")),
    ...(op.fault ? [element("pre", "", op.fault)] : []),
    ...listed("Changes", op.change?.slice(1), plain),
    ...listed("Changed constants", op.node.ops.filter((each) => each !== op && each.change), withType),
    ...listed("Results and their sizes", op.outputs, result),
    ...listed("Attributes", op.attributes, ([name, value]) => item(faint(`${name} = `), value)),
    ...listed("Requires", op.requires, plain),
    ...listed("Producers", op.inputs, operand),
    ...listed("Runs after", op.after, (each) => item(near(each))),
    ...listed("Consumers", [...op.consumers], (each) => item(near(each.id), faint(` ${each.type}`))),
    ...listed("Also called", op.aliases, plain),
  );
  panel.append(...listed("Where", shortSizesIn(panel.textContent), (n) => item(`${n} = ${data.sizes[n]}`)));
}

/** The short names of sizes in some text, and those that they are defined by. */
function shortSizesIn(text) {
  const namesIn = (some) => (some.match(/\$\d+/g) ?? []).filter((name) => name in data.sizes);
  const found = new Set(namesIn(text));
  for (const name of found) namesIn(data.sizes[name]).forEach((each) => found.add(each));
  return [...found];
}

function showFound(found) {
  panel.replaceChildren(element("h2", "", counted(found.length, "match", "matches")), ...listed("Ops", found, withType));
}

function showOverview() {
  const faulty = ops.filter((op) => op.fault), total = timeOf(ops);
  const slowest = ops.filter((op) => op.seconds).sort((a, b) => b.seconds - a.seconds).slice(0, 20);
  const typed = (op) => item(link(op.id), faint(` ${op.outputs?.[0][0] ?? ""}`));
  const fault = (op) => item(link(op.id), element("pre", "", op.fault.split("\n")[0].replace(`${op.name}: `, "")));
  const figures = [counted(ops.length, "op"), faulty.length && counted(faulty.length, "fault"), total && duration(total)];
  panel.replaceChildren(
    element("h2", "", figures.filter(Boolean).join(", ")),
    element("p", "", "Click a scope to open or close it, and an op or a line below to choose it. Drag to pan, and scroll to zoom."),
    ...listed("Faults, in red", faulty, fault),
    ...listed("Slowest, in orange", slowest, (op) => item(link(op.id), faint(` ${duration(op.seconds)}`))),
    ...listed("Added, in green", ops.filter((op) => op.change?.[0] === "added"), withType),
    ...listed("Changed, in yellow", ops.filter((op) => op.change?.[0] === "changed"), withType),
    ...listed("Removed", data.removed, plain),
    ...listed("Inputs", ops.filter((op) => op.type === "Placeholder"), typed),
  );
}
