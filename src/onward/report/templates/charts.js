// Drawing a chart again for a view: a range of steps, a smoothing, and the runs that are shown.
function svgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// An exponential moving average that isn't biased towards zero at its start. It forgets by steps,
// not by points, so that curves which are logged at different cadences lag alike. A point of a
// thinned curve enters as the mean of the values that it stands for.
function smooth({ steps, values, means }, memory) {
  let [sum, total] = [0, 0];
  return values.map((value, index) => {
    const gap = index ? steps[index] - steps[index - 1] : steps[1] - steps[0];
    const kept = Math.exp(-Math.max(gap, 1) / memory);
    sum = kept * sum + (1 - kept) * (means[index] ?? value);
    total = kept * total + (1 - kept);
    return sum / total;
  });
}

// The points from one step to another. Where the curve goes on, it is cut at that very step.
function between(steps, values, from, to, log) {
  const points = [];
  steps.forEach((step, index) => {
    const [before, a, b] = [steps[index - 1], values[index - 1], values[index]];
    for (const edge of [from, to]) {
      if (!(before < edge && edge < step)) continue;
      const share = (edge - before) / (step - before);
      points.push([edge, log ? a ** (1 - share) * b ** share : a + (b - a) * share, "cut"]);
    }
    if (from <= step && step <= to) points.push([step, b]);
  });
  return points;
}

class Chart {
  constructor(figure, drawing) {
    Object.assign(this, { figure, drawing });
    this.plots = [...figure.querySelectorAll("svg")];
    this.asWritten = this.plots.map((svg) => [...svg.children]);
  }

  get traces() {
    return (this.parsed ??= JSON.parse(this.figure.dataset.points));
  }

  smoothed(trace, memory) {
    if (!memory || trace.steps.length < 2 || "exact" in this.figure.dataset) return null;
    if (trace.memory !== memory) Object.assign(trace, { memory, smoothed: smooth(trace, memory) });
    return trace.smoothed;
  }

  draw(view) {
    this.plots.forEach((svg, index) => {
      const written = this.asWritten[index];
      svg.replaceChildren(...(view.isChanged ? this.plot(svg, written, view) : written));
      for (const group of svg.querySelectorAll("g")) {
        group.toggleAttribute("hidden", !view.isShown(group.dataset.run));
      }
    });
    const isThinned = view.isZoomed && this.traces.some((trace) => trace.means.length);
    this.figure.toggleAttribute("data-thinned", isThinned);
  }

  plot(svg, written, view) {
    const { left, right, top, bottom, height } = this.drawing.frame;
    const log = svg.matches(".log");
    const lines = this.traces.map((trace) => {
      const inView = (values) => between(trace.steps, values, view.from, view.to, log);
      const smoothed = this.smoothed(trace, view.memory);
      const raw = inView(trace.values);
      return smoothed ? { trace, curve: inView(smoothed), raw } : { trace, curve: raw };
    });
    // The axis fits the smoothed curves, so that one spike doesn't flatten them.
    const seen = lines.filter(({ trace }) => view.isShown(trace.run)).flatMap(({ curve }) => curve);
    const [least, most] = [Math.min, Math.max].map((best) =>
      seen.reduce((found, [, value]) => best(found, value), seen[0]?.[1] ?? 1),
    );
    const x = makeAxis(view.from, view.to, left, right, { whole: true });
    const y = makeAxis(least, most, bottom, top, { log });
    const groups = written.filter((element) => element.matches("g"));
    return [
      ...(seen.length ? y.ticks : []).flatMap(([at, label]) => [
        svgElement("path", { class: "grid", d: `M${left} ${at}H${right}` }),
        svgElement("text", { class: "y", x: left - 6, y: at + 4 }, label),
      ]),
      ...x.ticks.map(([at, label]) =>
        svgElement("text", { class: "x", x: at, y: height - 2 }, label),
      ),
      ...groups.map((group) => group.cloneNode()).map((group) => {
        const line = lines.find(({ trace }) => trace.run === Number(group.dataset.run));
        for (const [kind, d] of Object.entries(this.paths(line, x, y, view))) {
          if (d) group.append(svgElement("path", { class: kind, d }));
        }
        return group;
      }),
      written.at(-1),
    ];
  }

  paths({ trace, curve, raw }, x, y, view) {
    const { shapes, marks, dottedUpTo } = this.drawing;
    const marked = { ...marks[trace.run], nonfinite: [trace.nonfinite ?? NaN] };
    const paths = {};
    for (const [kind, shape] of Object.entries(shapes)) {
      const places = marked[kind].filter((s) => view.from <= s && s <= view.to).map(x.place);
      const apart = new Map(places.map((at) => [Math.floor(at / 4), at]));
      paths[kind] = [...apart.values()].map((at) => `M${at} ${shape}`).join("");
    }
    const point = ([step, value]) => `${x.place(step)} ${y.place(value)}`;
    const line = (points) => (points?.length ? `M${points.map(point).join("L")}` : "");
    const logged = curve.filter(([, , isCut]) => !isCut);
    const dots = logged.length <= dottedUpTo ? logged.map((p) => `M${point(p)}h0`) : [];
    return { ...paths, raw: line(raw), curve: line(curve), dots: dots.join("") };
  }
}

