// The arithmetic behind a chart. A curve is {x, y}, and a null in y is a value that was not finite.

// The mean of each value and those less than `width` before it. A gap stays a gap.
function smoothed({ x, y }, width) {
  if (!x.some((value, i) => i && value - x[i - 1] < width)) return { x, y, exact: true };
  const means = y.map((value, i) => {
    if (value === null) return null;
    let sum = 0, count = 0;
    for (let j = i; j >= 0 && x[i] - x[j] < width; j--) {
      if (y[j] !== null) [sum, count] = [sum + y[j], count + 1];
    }
    return sum / count;
  });
  return { x, y: means };
}

// The mean of curves that lie on one grid, each over its own stretch, with its 95% t interval.
// That is cut to the lowest and highest curve, or a few runs would give a band that no run can reach.
function averaged(grid, curves, quantiles) {
  const columns = grid.map(() => []);
  for (const { start, y } of curves) y.forEach((value, i) => columns[start + i].push(value));
  const mean = { x: grid, y: [], low: [], high: [], n: [] };
  for (const values of columns) {
    const n = values.length, known = n && !values.includes(null);
    const centre = known ? values.reduce((a, b) => a + b) / n : null;
    const squares = values.reduce((sum, value) => sum + (value - centre) ** 2, 0);
    const half = known && n > 1 ? quantiles[n - 2] * Math.sqrt(squares / (n - 1) / n) : null;
    mean.y.push(centre);
    mean.n.push(n);
    mean.low.push(half === null ? null : Math.max(centre - half, Math.min(...values)));
    mean.high.push(half === null ? null : Math.min(centre + half, Math.max(...values)));
  }
  return mean;
}

// The part of a curve inside a zoom, and a point on either side, so that the y axis fits it.
function within(curve, range) {
  if (!range) return curve;
  const first = curve.x.findIndex((x) => x >= range[0]), past = curve.x.findIndex((x) => x > range[1]);
  const [start, end] = first < 0 || past === 0 ? [0, 0] : [Math.max(first - 1, 0), past < 0 ? undefined : past + 1];
  return Object.fromEntries(Object.entries(curve).map(
    ([name, part]) => [name, Array.isArray(part) ? part.slice(start, end) : part]));
}

// The first and past-the-last place of each stretch in which `holds(place)`.
function stretches(size, holds) {
  const found = [];
  for (let i = 0; i < size; i++) {
    if (!holds(i)) continue;
    if (found.at(-1)?.[1] === i) found.at(-1)[1]++;
    else found.push([i, i + 1]);
  }
  return found;
}
