// Conveniences only: the page is complete without this script.
const readout = document.getElementById("readout");
const names = [...document.querySelectorAll("#runs tbody label")];
const isShown = (run) => names[run].querySelector("input")?.checked ?? true;

for (const box of document.querySelectorAll("[data-shows]")) {
  box.addEventListener("change", () => {
    for (const trace of document.querySelectorAll(`[data-run="${box.dataset.shows}"]`)) {
      trace.toggleAttribute("hidden", !box.checked);
    }
  });
}

function nearestRow({ run, steps, values }, step) {
  const distances = steps.map((other) => Math.abs(other - step));
  const nearest = distances.indexOf(Math.min(...distances));
  const row = document.createElement("div");
  row.append(
    names[run].querySelector("i").cloneNode(),
    `${names[run].textContent}: ${values[nearest]} at step ${steps[nearest]}`,
  );
  return row;
}

for (const svg of document.querySelectorAll(".chart svg")) {
  let traces;
  svg.addEventListener("pointermove", ({ clientX, clientY }) => {
    const { axis, points } = svg.parentElement.dataset;
    const [left, right, lastStep] = axis.split(" ").map(Number);
    const pointer = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    const x = Math.min(Math.max(pointer.x, left), right);
    const step = ((x - left) / (right - left)) * lastStep;
    traces ??= JSON.parse(points).filter((trace) => trace.steps.length);
    const rows = traces.filter((trace) => isShown(trace.run)).map((t) => nearestRow(t, step));
    svg.querySelector(".cursor").setAttribute("transform", `translate(${x})`);
    readout.replaceChildren(...rows);
    readout.hidden = !rows.length;
    const room = document.documentElement.clientWidth - readout.offsetWidth - 4;
    readout.style.left = `${Math.max(0, Math.min(clientX + 14, room))}px`;
    readout.style.top = `${Math.min(clientY + 14, innerHeight - readout.offsetHeight)}px`;
  });
  svg.addEventListener("pointerleave", () => (readout.hidden = true));
}

for (const slider of document.querySelectorAll(".picture input")) {
  const figure = slider.closest("figure");
  const images = [...figure.querySelectorAll("img")];
  slider.addEventListener("input", () => {
    images.forEach((image, index) => (image.hidden = index !== slider.valueAsNumber));
    figure.querySelector("output").value = `step ${images[slider.valueAsNumber].dataset.step}`;
  });
}
