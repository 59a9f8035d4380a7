// Live bytes over time, against the arena, the bound and the measured peak.

// The lines often coincide, so each has dashes that leave the others in view.
const kReferenceStyles = {
  arena: {dashes: [], border: 'solid'},
  bound: {dashes: [8, 6], border: 'dashed'},
  measured: {dashes: [2, 5], border: 'dotted'},
};

// Each reference is {style, label, bytes}.
function showReferences(references) {
  byId('references')
      .replaceChildren(...references.map(
          ({style, label, bytes}) =>
              legendItem(`${label} ${formatBytes(bytes)}`, {
                color: `var(--${style})`,
                borderTopStyle: kReferenceStyles[style].border
              })));
}

function drawCurve(plot, {scene, time, mark, references}) {
  const highest = Math.max(
      1, scene.levels[scene.peak],
      ...references.map(({bytes}) => Number(bytes)));
  const bytes = new Axis(highest * 1.04, 1);
  plot.begin();
  plot.drawAxes(scene, time, bytes);

  // A pixel shows the highest level under it, so that no peak falls between
  // two, and the line reaches down to the lowest.
  const {context} = plot;
  const bottom = plot.top + plot.height;
  const [tops, feet] = [[], []];
  let before = null;
  for (let x = 0; x < plot.width; ++x) {
    const first = Math.floor(time.at(x / plot.width));
    const end = Math.min(time.at((x + 1) / plot.width), scene.columns);
    let [low, high] = [scene.levels[first], scene.levels[first]];
    for (let column = first + 1; column < end; ++column) {
      low = Math.min(low, scene.levels[column]);
      high = Math.max(high, scene.levels[column]);
    }
    const top = Math.round(plot.y(bytes, Math.max(high, before ?? high)));
    const foot = Math.round(plot.y(bytes, Math.min(low, before ?? low)));
    tops.push(top);
    feet.push(foot + plot.scale);
    before = scene.levels[Math.max(first, Math.ceil(end) - 1)];
  }
  const fillBetween = (colour, upper, lower) => {
    context.fillStyle = plot.colour(colour);
    // One rectangle for each run of equal pixels.
    for (let x = 0, end = 1; x < plot.width; x = end++) {
      while (upper[end] === upper[x] && lower[end] === lower[x]) ++end;
      context.fillRect(plot.left + x, upper[x], end - x, lower[x] - upper[x]);
    }
  };
  fillBetween('wash', tops, tops.map(() => bottom));
  fillBetween('accent', tops, feet);

  for (const {style, bytes: level} of references) {
    const {dashes} = kReferenceStyles[style];
    plot.across(
        plot.y(bytes, Number(level)), style, dashes.length ? 2 : 1, dashes);
  }
  plot.drawMark(time, mark);
}
