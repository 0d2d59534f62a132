// Conveniences only: the page is complete without this script.
const byId = (id) => document.getElementById(id);
const names = [...document.querySelectorAll("#runs tbody label")];
const isShown = (run) => names[run].querySelector("input")?.checked ?? true;

function showReadout(chart, view, step, { clientX, clientY }) {
  const shown = chart.traces.filter((trace) => trace.steps.length && isShown(trace.run));
  const rows = shown.map((trace) => {
    const { run, steps, values } = trace;
    const isNearer = (a, b) => Math.abs(a - step) < Math.abs(b - step);
    const nearest = steps.reduce((best, s, index) => (isNearer(s, steps[best]) ? index : best), 0);
    const smoothed = chart.smoothed(trace, view.memory)?.[nearest];
    const row = document.createElement("div");
    row.append(
      names[run].querySelector("i").cloneNode(),
      `${names[run].textContent}: ${values[nearest]} at step ${steps[nearest]}`,
      smoothed === undefined ? "" : `, smoothed ${Number(smoothed.toPrecision(4))}`,
    );
    return row;
  });
  const readout = byId("readout");
  readout.replaceChildren(...rows);
  readout.hidden = !rows.length;
  const room = document.documentElement.clientWidth - readout.offsetWidth - 4;
  readout.style.left = `${Math.max(0, Math.min(clientX + 14, room))}px`;
  readout.style.top = `${Math.min(clientY + 14, innerHeight - readout.offsetHeight)}px`;
}

function followPointer(chart, svg, view, zoom) {
  const { left, right, top, bottom } = chart.drawing.frame;
  const stepAt = (x) => view.from + ((x - left) / (right - left)) * (view.to - view.from);
  const selection = svgElement("path", { class: "selection" });
  let start = null;
  function placeOf({ clientX, clientY }) {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    return Math.min(Math.max(x, left), right);
  }
  function endDrag() {
    start = null;
    selection.remove();
  }
  svg.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    start = placeOf(event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    const x = placeOf(event);
    svg.querySelector(".cursor").setAttribute("transform", `translate(${x})`);
    showReadout(chart, view, stepAt(x), event);
    if (start === null) return;
    selection.setAttribute("d", `M${start} ${top}H${x}V${bottom}H${start}z`);
    svg.append(selection);
  });
  svg.addEventListener("pointerup", (event) => {
    const [a, b] = [start ?? NaN, placeOf(event)];
    endDrag();
    if (Math.abs(a - b) > 4) zoom(stepAt(Math.min(a, b)), stepAt(Math.max(a, b)));
  });
  svg.addEventListener("pointercancel", endDrag);
  svg.addEventListener("pointerleave", () => (byId("readout").hidden = true));
  svg.addEventListener("dblclick", () => zoom(0, Infinity));
}

function setUpCharts(controls) {
  const drawing = JSON.parse(controls.dataset.drawing);
  const charts = [...document.querySelectorAll(".chart")].map((one) => new Chart(one, drawing));
  const lastStep = Number(charts[0].figure.dataset.axis.split(" ")[2]);
  const view = { from: 0, to: lastStep, memory: 0, isShown };

  function redraw() {
    view.isZoomed = view.from > 0 || view.to < lastStep;
    view.isChanged = view.isZoomed || view.memory > 0 || !names.every((_, run) => isShown(run));
    [byId("from").value, byId("to").value] = [view.from, view.to];
    byId("reset").disabled = !view.isZoomed;
    for (const chart of charts) chart.draw(view);
  }
  function zoom(from, to) {
    [from, to] = [Math.max(0, Math.floor(from)), Math.min(Math.ceil(to), lastStep)];
    if (from < to) Object.assign(view, { from, to });
    redraw();
  }

  byId("smoothing").addEventListener("input", ({ target }) => {
    const steps = Math.max(lastStep / 5, 2) ** target.valueAsNumber;
    view.memory = target.valueAsNumber && Number(steps.toPrecision(2));
    byId("memory").textContent = view.memory ? `over ${view.memory} steps` : "off";
    redraw();
  });
  // The end that was typed last holds, and the other gives way to it.
  byId("from").addEventListener("change", ({ target: { value } }) =>
    zoom(value, value < view.to ? view.to : Infinity),
  );
  byId("to").addEventListener("change", ({ target: { value } }) =>
    zoom(value && value <= view.from ? 0 : view.from, value || Infinity),
  );
  byId("reset").addEventListener("click", () => zoom(0, Infinity));
  for (const box of document.querySelectorAll("[data-shows]")) {
    box.addEventListener("change", redraw);
  }
  for (const chart of charts) {
    for (const svg of chart.plots) followPointer(chart, svg, view, zoom);
  }
  controls.hidden = false;
  redraw();
}

if (byId("controls")) setUpCharts(byId("controls"));

for (const slider of document.querySelectorAll(".steps input")) {
  const figure = slider.closest("figure");
  const results = [...figure.querySelectorAll("[data-step]")];
  slider.hidden = false;
  slider.addEventListener("input", () => {
    results.forEach((result, index) => (result.hidden = index !== slider.valueAsNumber));
    figure.querySelector("output").value = `step ${results[slider.valueAsNumber].dataset.step}`;
  });
}

addEventListener("load", () => {
  for (const image of document.images) {
    image.classList.toggle("enlarged", 2 * image.naturalWidth < image.parentElement.clientWidth);
  }
});
