// What the other scripts share, and the buttons that copy a command.
"use strict";

// Users' names reach the page only through this, as text.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function dataOf(container) {
  return JSON.parse(container.querySelector("script[type='application/json']").textContent);
}

function scaled(value, units) {
  const [size, unit] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`;
}

function formatted(value, unit) {
  if (value == null) return "–";
  if (value === 0) return "0";
  if (unit === "s") return scaled(value, [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
  if (unit === "bytes") return scaled(value, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
  return `${Number(value.toPrecision(3))}${unit === "%" ? "" : " "}${unit}`;
}

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Press Ctrl-C"; // a page that is served over HTTP has no clipboard
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}
