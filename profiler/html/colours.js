// Which of the palette's fills each life gets.

// The last fill is for all that the others leave.
const kFills = 8;

// Repeated blocks share a colour: "layers.3.mlp" becomes "layers.*.mlp".
const foldIndices = (module) => module.replace(/(?<=^|\.)\d+(?=\.|$)/g, '*');

// Those that tell the scene's lives apart, each {label, keyOf, bySize}.
function colourSchemes(scene) {
  const byText = (label, field, fold = (text) => text) => scene.varies(field) &&
      {label, keyOf: (id) => fold(scene.text(field, id))};
  return [
    byText('module', 'module', foldIndices),
    byText('operator', 'op'),
    byText('source line', 'source'),
    {label: 'size', keyOf: (id) => scene.text('size', id), bySize: true},
  ].filter(Boolean);
}

// The groups that cover most of the map get a fill of their own. Shows the
// legend, and returns each life's fill.
function assignFills(scene, {keyOf, bySize}) {
  const {begin, end} = scene.lives;
  const keys = [];
  for (const id of scene.ids) keys[id] = keyOf(id);
  const groups = groupLives(
      scene.ids, (id) => keys[id],
      (id) => scene.size[id] * (end[id] - begin[id]));
  const chosen = groups.filter(({key}) => key).slice(0, kFills - 1);
  if (bySize) chosen.sort((a, b) => scene.size[b.first] - scene.size[a.first]);
  const named = chosen.map(({key}) => key);
  const item = (label, fill) =>
      legendItem(label, {color: `var(--fill-${fill})`});
  const items = named.map(item);
  if (groups.length > named.length) items.push(item('other', kFills - 1));
  byId('colours').replaceChildren(...items);

  const fills = new Uint8Array(begin.length);
  for (const id of scene.ids) {
    const fill = named.indexOf(keys[id]);
    fills[id] = fill < 0 ? kFills - 1 : fill;
  }
  return fills;
}
