// The page's state, and the controls that change it.

const data = JSON.parse(byId('data').textContent);
const curve = new Plot(byId('curve'));
const map = new MapPlot(byId('map'));
const table = new Table(select, zoomTo);
// Replaced by loadScene().
let state = null;
let framePending = false;

function redraw() {
  if (framePending) return;
  framePending = true;
  requestAnimationFrame(() => {
    framePending = false;
    const {scene, time} = state;
    drawCurve(curve, state);
    map.draw(state);
    const end = Math.min(Math.ceil(time.at(1)), scene.columns);
    byId('window').textContent =
        `Showing ${scene.unit}s ${scene.during(Math.floor(time.low), end)}` +
        (scene.steps ? '' : ', spaced by event');
  });
}

const chosenRank = () => data.ranks[byId('rank').selectedIndex];
const chosenProgram = () => data.programs[chosenRank().program];
const measuredHere = () =>
    data.measured?.rank === chosenRank().rank ? data.measured : null;

function loadRank() {
  const {timelines, pools, highest} = chosenProgram();
  const measured = measuredHere();
  offer(
      byId('entry'), timelines.map(({name}) => name),
      measured?.entry ?? highest);
  const labels = pools.map(({name, bytes}) => `${name}: ${formatBytes(bytes)}`);
  offer(byId('pool'), pools.length > 1 ? ['all', ...labels] : ['all'], 0);
  showFigures(chosenProgram(), measured);
  loadScene();
}

function loadScene() {
  const program = chosenProgram();
  const entry = byId('entry').selectedIndex;
  const pool = byId('pool').selectedIndex - 1;
  const scene = new Scene(
      data.strings, program, program.timelines[entry], pool < 0 ? null : pool);
  // The bound and the measurement are of all pools together.
  const references = [
    {style: 'arena', label: 'Arena', bytes: scene.arena},
    pool < 0 && {
      style: 'bound',
      label: 'Lower bound',
      bytes: program.lower_bound_bytes
    },
    pool < 0 && measuredHere()?.entry === entry && {
      style: 'measured',
      label: 'Measured peak',
      bytes: data.measured.live_bytes
    },
  ].filter(Boolean);
  state = {
    scene,
    references,
    time: new Axis(scene.columns, 4),
    offset: new Axis(scene.height, 16),
    schemes: colourSchemes(scene),
    // The column that is broken down, and the group chosen from its breakdown.
    mark: scene.peak,
    group: null,
    hovered: null,
  };
  const labels = state.schemes.map(({label}) => label);
  offer(
      byId('colour'), labels,
      Math.max(labels.indexOf(byId('colour').value), 0));
  showReferences(references);
  table.setScene(scene);
  recolour();
  filter();
  select(null);
  showBreakdown(scene, state.mark, chooseGroup);
}

function recolour() {
  state.fills =
      assignFills(state.scene, state.schemes[byId('colour').selectedIndex]);
  redraw();
}

function filter() {
  const {scene, group, mark} = state;
  let found = scene.search(byId('search').value);
  if (group) {
    found = found.filter((id) => scene.text(group.field, id) === group.key);
    byId('group').textContent = `Only ${group.key || '(none)'} \u00d7`;
  }
  if (byId('only-live').checked) {
    found = found.filter((id) => scene.isLive(id, mark));
  }
  state.found = found;
  byId('group').hidden = !group;
  const all = scene.ids.length;
  const some = found.length < all ? `${formatExact(found.length)} of ` : '';
  byId('count').textContent =
      `${some}${formatExact(all)} buffer${all === 1 ? '' : 's'}`;
  table.show(found);
  redraw();
}

// Choosing it again clears it.
function chooseGroup(group) {
  const same =
      group?.field === state.group?.field && group?.key === state.group?.key;
  state.group = same ? null : group;
  filter();
}

function select(id) {
  state.selected = id;
  table.select(id);
  showDetails(state.scene, id, zoomTo);
  redraw();
}

function zoomTo(id) {
  const {lives, low, size} = state.scene;
  state.time.frame(lives.begin[id], lives.end[id]);
  state.offset.frame(low[id], low[id] + size[id]);
  map.box.scrollIntoView({block: 'nearest'});
  redraw();
}

function setMark(column) {
  const {scene, time} = state;
  state.mark = Math.max(0, Math.min(column, scene.columns - 1));
  const share = time.shareOf(state.mark + 0.5);
  if (share < 0 || share > 1) time.pan(share - 0.5);
  showBreakdown(scene, state.mark, chooseGroup);
  if (byId('only-live').checked) filter();
  redraw();
}

// With the keys and the button that do each.
const kActions = [
  ['+ =', 'time-in', () => state.time.zoomNear(2, state.mark + 0.5)],
  ['-', 'time-out', () => state.time.zoomNear(0.5, state.mark + 0.5)],
  [']', 'offset-in', () => state.offset.zoom(2)],
  ['[', 'offset-out', () => state.offset.zoom(0.5)],
  ['0', 'reset', () => [state.time, state.offset].map((axis) => axis.reset())],
  ['p', 'to-peak', () => setMark(state.scene.peak)],
  ['< ,', null, () => setMark(state.mark - 1)],
  ['> .', null, () => setMark(state.mark + 1)],
  ['ArrowLeft', null, () => state.time.pan(-0.2)],
  ['ArrowRight', null, () => state.time.pan(0.2)],
  ['ArrowDown', null, () => state.offset.pan(-0.2)],
  ['ArrowUp', null, () => state.offset.pan(0.2)],
];
const actionOfKey = new Map();
for (const [keys, button, change] of kActions) {
  const act = () => {
    change();
    redraw();
  };
  for (const key of keys.split(' ')) actionOfKey.set(key, act);
  if (button) byId(button).onclick = act;
}

const navigation = {
  zoom(axis, factor, share) {
    state[axis].zoom(factor, share);
    redraw();
  },
  pan(axis, share) {
    state[axis].pan(share);
    redraw();
  },
  key(key) {
    actionOfKey.get(key)?.();
    return actionOfKey.has(key);
  },
};
const columnAt = (point) => Math.floor(state.time.at(point.x));
listenToPlot(curve, false, {
  ...navigation,
  click: (point) => setMark(columnAt(point)),
  hover: (point, event) =>
      showTooltip(point && describeMoment(state.scene, columnAt(point)), event),
});
listenToPlot(map, true, {
  ...navigation,
  click: (point) => select(map.lifeAt(state, point)),
  hover(point, event) {
    const id = point && map.lifeAt(state, point);
    showTooltip(id === null ? null : describeLife(state.scene, id), event);
    if (id !== state.hovered) redraw();
    state.hovered = id;
  },
});

byId('rank').onchange = loadRank;
byId('entry').onchange = byId('pool').onchange = loadScene;
byId('colour').onchange = recolour;
byId('search').oninput = byId('only-live').onchange = filter;
byId('group').onclick = () => chooseGroup(null);
byId('search').onkeydown = (event) => {
  if (event.key !== 'Enter' || table.ids.length === 0) return;
  const next = (table.ids.indexOf(state.selected) + 1) % table.ids.length;
  select(table.ids[next]);
  zoomTo(table.ids[next]);
};
document.addEventListener('keydown', (event) => {
  if (event.key === 'Escape') showTooltip(null);
  if (event.key !== '/' || event.target === byId('search')) return;
  event.preventDefault();
  byId('search').focus();
});

showHeading(data);
offer(
    byId('rank'),
    data.ranks.map(
        ({rank, program, place}) => `${rank}${place && ` (${place})`}: ` +
            formatBytes(data.programs[program].total_bytes)),
    data.ranks.findIndex(({rank}) => rank === data.first_rank));
loadRank();
followTheme(redraw);
new ResizeObserver(redraw).observe(map.box);
