// The three texts. Only the lines in view are in the document, since a model has tens of thousands.

const LINE_HEIGHT = 18;

class Pane {
  /** `choose` is called with the number of an op whose line is clicked. */
  constructor(name, choose) {
    const section = document.getElementById(name);
    this.lines = data.panes[name];
    this.note = section.querySelector("span");
    this.window = section.querySelector(".pane");
    this.sheet = this.window.firstElementChild;
    this.sheet.style.height = `${this.lines.length * LINE_HEIGHT}px`;
    this.window.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.window);
    this.sheet.addEventListener("click", (event) => {
      // A line that built several ops gives the next one at each click.
      const owners = event.target.owners ?? [];
      const next = owners[(owners.indexOf(state.chosen) + 1) % owners.length];
      if (owners.length && getSelection().isCollapsed) choose(next, this);
    });
  }

  draw() {
    const first = Math.max(0, Math.floor(this.window.scrollTop / LINE_HEIGHT) - 5);
    const count = Math.ceil(this.window.clientHeight / LINE_HEIGHT) + 10;
    this.sheet.style.paddingTop = `${first * LINE_HEIGHT}px`;
    this.sheet.replaceChildren(...this.lines.slice(first, first + count).map(([text, ...owners]) => {
      const line = element("div", "line", text);
      line.classList.toggle("owned", owners.length > 0);
      line.classList.toggle("fault", owners.some((id) => ops[id].fault));
      line.classList.toggle("chosen", owners.includes(state.chosen));
      return Object.assign(line, { owners });
    }));
  }

  /** Lights up the lines of the chosen op, and scrolls to the first unless `stays`. */
  follow(stays) {
    const own = this.lines.flatMap((line, at) => (line.includes(state.chosen, 1) ? [at] : []));
    const sharers = own.length === 1 ? this.lines[own[0]].slice(1) : [];
    const turn = `op ${sharers.indexOf(state.chosen) + 1} of this line's ${sharers.length}`;
    const size = own.length ? counted(own.length, "line") : "none for this op";
    this.note.textContent = state.chosen === null ? "" : sharers.length > 1 ? turn : size;
    if (own.length && !stays) this.window.scrollTop = (own[0] - 3) * LINE_HEIGHT;
    this.draw();
  }
}
