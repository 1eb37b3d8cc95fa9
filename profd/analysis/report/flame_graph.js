// Draws the flame graphs of code.py, and lets a reader search and zoom them.
"use strict";

const ROW_HEIGHT = 19; // px
const MIN_WIDTH = 0.002; // of the graph; narrower boxes appear once it is zoomed

class FlameGraph {
  constructor(container) {
    const toNode = ([name, ms, running, callees], caller) => {
      const node = { name, ms, running, caller };
      node.callees = callees.map((each) => toNode(each, node));
      return node;
    };
    this.all = toNode(dataOf(container), null);
    this.boxes = container.querySelector(".flames");
    this.search = container.querySelector("[type=search]");
    this.showsIdle = container.querySelector("[type=checkbox]");
    this.result = container.querySelector("output");
    // The root's callees are the threads at work, and then any idle ones.
    this.showsIdle.parentElement.hidden = this.all.callees.length < 2;

    this.search.addEventListener("input", () => {
      this.draw();
      this.boxes.scrollTop = (this.boxes.querySelector(".match")?.offsetTop ?? 0) - this.boxes.clientHeight / 2;
    });
    this.showsIdle.addEventListener("change", () => this.zoomTo(this.root));
    container.querySelector(".controls button").addEventListener("click", () => this.zoomTo(this.root));
    this.boxes.addEventListener("click", ({ target }) => target.node && this.zoomTo(target.node, true));
    this.boxes.addEventListener("keydown", (event) => this.onKey(event));
    this.zoomTo(this.root);
  }

  get root() {
    return this.showsIdle.checked ? this.all : this.all.callees[0];
  }

  zoomTo(node, takesFocus = false) {
    this.zoomed = node;
    this.draw();
    if (takesFocus) node.box.focus();
  }

  matches(node) {
    const text = this.search.value.trim().toLowerCase();
    return text !== "" && node.name.toLowerCase().includes(text);
  }

  // A match within a match counts once.
  matchedMs(node) {
    return this.matches(node) ? node.ms : node.callees.reduce((sum, each) => sum + this.matchedMs(each), 0);
  }

  box(node, depth, left, width) {
    const share = ((100 * node.ms) / this.root.ms).toFixed(1);
    const title = `${node.name}: ${formatted(node.ms / 1000, "s")}, ${share}% of all, ${node.running}% running`;
    const style = `top: ${ROW_HEIGHT * depth}px; left: ${100 * left}%; width: ${100 * width}%; --running: ${node.running}%`;
    // Only one box is in the order of the Tab key. The arrow keys reach the others.
    node.box = element("button", { type: "button", title, ariaLabel: title, style, node, tabIndex: node === this.zoomed ? 0 : -1 }, node.name);
    node.box.classList.toggle("match", this.matches(node));
    this.depth = Math.max(this.depth, depth + 1);
    return node.box;
  }

  *boxesFrom(node, depth, left) {
    yield this.box(node, depth, left, node.ms / this.zoomed.ms);
    for (const callee of node.callees) {
      if (callee.ms >= MIN_WIDTH * this.zoomed.ms) yield* this.boxesFrom(callee, depth + 1, left);
      left += callee.ms / this.zoomed.ms;
    }
  }

  draw() {
    const callers = [];
    for (let node = this.zoomed; node !== this.root; node = node.caller) callers.unshift(node.caller);
    this.depth = 0;
    const above = callers.map((node, depth) => this.box(node, depth, 0, 1));
    for (const box of above) box.classList.add("caller");
    this.boxes.replaceChildren(...above, ...this.boxesFrom(this.zoomed, callers.length, 0));
    this.boxes.style.height = `${ROW_HEIGHT * this.depth}px`;
    const matched = this.matchedMs(this.root);
    const found = `${formatted(matched / 1000, "s")} match: ${((100 * matched) / this.root.ms).toFixed(1)}% of all`;
    this.result.value = this.search.value.trim() === "" ? "" : matched ? found : "Nothing matches";
  }

  onKey(event) {
    const { node } = event.target;
    if (!node) return;
    const drawn = (nodes) => nodes.filter((each) => each.box?.isConnected);
    const siblings = drawn(node.caller?.callees ?? []);
    const next = {
      ArrowUp: drawn(node.caller ? [node.caller] : [])[0],
      ArrowDown: drawn(node.callees)[0],
      ArrowLeft: siblings[siblings.indexOf(node) - 1],
      ArrowRight: siblings[siblings.indexOf(node) + 1],
    };
    if (event.key === "Escape") this.zoomTo(this.root, true);
    if (event.key in next) event.preventDefault();
    next[event.key]?.box.focus();
  }
}

for (const container of document.querySelectorAll(".flame-graph")) new FlameGraph(container);
