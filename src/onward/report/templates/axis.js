// An axis for a zoom, by the rules of axis.py, which lays out the page as it opens.
function roundGap(span) {
  const unit = 10 ** Math.floor(Math.log10(span / 7));
  return unit * [1, 2, 5, 10, 20].find((factor) => factor * unit >= span / 7);
}

function roundNumbers(low, high, leastGap = 0) {
  const gap = Math.max(roundGap(high - low), leastGap);
  const first = Math.ceil(low / gap - 1e-6);
  const length = Math.floor(high / gap + 1e-6) - first + 1;
  return Array.from({ length }, (_, n) => (first + n) * gap);
}

function tickLabel(tick) {
  const size = Math.abs(tick);
  const short = (value) => Number(value.toPrecision(10));
  if (size >= 1e12 || (size && size < 1e-4)) return short(tick).toExponential();
  const power = size < 1e4 ? 0 : Math.floor(Math.log10(size) / 3);
  return short(tick / 1000 ** power) + ["", "k", "M", "G"][power];
}

function makeAxis(least, most, start, end, { log = false, whole = false } = {}) {
  const scale = (value) => (log ? Math.log10(Math.max(value, 1e-300)) : value);
  let [low, high] = [scale(least), scale(most)];
  if (!whole && high - low <= Math.max(Math.abs(high) * 1e-7, 1e-300)) {
    const margin = Math.abs(high) > 1e-300 && !log ? Math.abs(high) / 10 : 1;
    [low, high] = [low - margin, high + margin];
  }
  for (let turn = 0; turn < 2 && !log && !whole; turn++) {
    const gap = roundGap(high - low);
    [low, high] = [gap * Math.floor(low / gap + 1e-6), gap * Math.ceil(high / gap - 1e-6)];
  }
  function ticks() {
    if (!log) return roundNumbers(low, high, Number(whole));
    if (high - low >= 2.5) return roundNumbers(low, high, 1).map((power) => 10 ** power);
    if (high - low < 1) return roundNumbers(10 ** low, 10 ** high);
    const all = [0, 1, 2, 3].flatMap((n) => [1, 2, 5].map((f) => f * 10 ** (Math.floor(low) + n)));
    return all.filter((tick) => 10 ** low <= tick && tick <= 10 ** high);
  }
  function place(value) {
    // A browser doesn't draw a line to a point that is very far off.
    const share = Math.max(-100, Math.min((scale(value) - low) / (high - low), 100));
    return Math.round(10 * (start + share * (end - start))) / 10;
  }
  return { place, ticks: ticks().map((tick) => [place(tick), tickLabel(tick)]) };
}

