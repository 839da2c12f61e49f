"use strict";

const panel = document.querySelector("aside");
const filter = document.getElementById("filter");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Steps are joined by arcs in the margin, and ops by curves from left to right.
function curve(from, to, isStep) {
  if (isStep) {
    const x = to.offsetLeft, start = from.offsetTop + from.offsetHeight - 9, end = to.offsetTop + 9;
    const bend = x - Math.min(90, 3 * Math.sqrt(Math.abs(end - start)));
    return `M${x} ${start} C${bend} ${start} ${bend} ${end} ${x} ${end}`;
  }
  const left = from.offsetLeft + from.offsetWidth, right = to.offsetLeft;
  const start = from.offsetTop + from.offsetHeight / 2, end = to.offsetTop + to.offsetHeight / 2;
  // A curve that skips a column would otherwise be hidden behind the ops in it.
  const lift = right - left > 70 && start === end ? 18 : 0;
  const bends = `${left + 12} ${start - lift} ${right - 12} ${end - lift}`;
  return `M${left} ${start} C${bends} ${right} ${end}`;
}

function pathsOf(drawing) {
  const isStep = drawing.matches(".graph");
  return all(isStep ? ".step" : ".op", drawing).flatMap((to) =>
    to.dataset.after.split(" ").flatMap((identifier) => {
      const from = identifier && document.getElementById(identifier);
      if (!from || from.hidden || to.hidden) return [];
      const path = document.createElementNS(drawing.firstElementChild.namespaceURI, "path");
      path.setAttribute("d", curve(from, to, isStep));
      path.classList.toggle("selected", from.matches(".selected") || to.matches(".selected"));
      return [path];
    }),
  );
}

function draw() {
  // Measuring everything before changing anything spares the browser a layout for each drawing.
  const drawings = all(".drawing").map((drawing) => [drawing, pathsOf(drawing)]);
  for (const [drawing, paths] of drawings) {
    paths.sort((one, other) => one.classList.length - other.classList.length);
    drawing.firstElementChild.replaceChildren(...paths);
  }
}

function select(step, place) {
  for (const each of all(".step")) each.classList.toggle("selected", each === step);
  const details = step.querySelector("template");
  const listing = details.dataset.listing && document.getElementById(details.dataset.listing);
  const parts = listing ? [details, listing] : [details];
  panel.replaceChildren(...parts.map((part) => part.content.cloneNode(true)));
  mark(place);
  draw();
}

function mark(place) {
  for (const op of all(".op")) op.classList.toggle("marked", Boolean(place) && op.title === place);
  for (const button of all("button", panel)) {
    button.parentElement.classList.toggle("marked", button.value === place);
  }
}

function applyFilter() {
  const wanted = filter.value.trim();
  for (const step of all(".step")) {
    const places = JSON.parse(step.dataset.places);
    // Line 12 is not line 120.
    step.hidden = /:\d+$/.test(wanted)
      ? !places.some((place) => place.endsWith(wanted))
      : !`${step.textContent} ${places}`.toLowerCase().includes(wanted.toLowerCase());
  }
  draw();
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".line button")) {
    filter.value = target.value;
    mark(target.value);
    applyFilter();
  } else if (target.closest(".step")) {
    select(target.closest(".step"), target.closest(".op")?.title);
  }
});
document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.matches(".step")) select(target);
});
filter.addEventListener("input", applyFilter);
window.addEventListener("resize", draw);
draw();
