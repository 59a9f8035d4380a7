// The facts about one life or one moment, in the tooltip or the side panel.

function factList(facts) {
  const entries = facts.filter(([, value]) => value);
  return element(
      'dl', {className: 'facts'},
      ...entries.flatMap(
          ([label,
            value]) => [element('dt', {}, label), element('dd', {}, value)]));
}

function describeLife(scene, id) {
  const {lives} = scene;
  const step = (column) => column >= 0 &&
      `step ${scene.time(column)}: ${scene.describeStep(column).join('\n')}`;
  return [
    element('h2', {}, scene.text('name', id)),
    factList([
      ['Size', formatBoth(lives.size[id])],
      ['Tensor', scene.text('tensor', id)],
      ['Role', scene.text('role', id)],
      [
        'Pool', scene.allPools.length > 1 && scene.allPools[lives.pool[id]].name
      ],
      ['Offset', formatExact(lives.offset[id])],
      [
        'Live', `${scene.unit}s ${scene.during(lives.begin[id], lives.end[id])}`
      ],
      ['Made by', step(lives.producer?.[id])],
      ['Code', scene.text('code', id)],
      ['Last use', step(lives.last_use?.[id])],
    ]),
  ];
}

function describeMoment(scene, column) {
  return [
    element('h2', {}, `At ${scene.unit} ${scene.time(column)}`),
    factList([
      ['Live', formatBoth(scene.liveBytes[column])],
      ['Runs', scene.describeStep(column).join('\n')],
    ]),
  ];
}

// Calls open(id) to zoom to it.
function showDetails(scene, id, open) {
  if (id === null) {
    byId('details').replaceChildren(element(
        'p', {className: 'quiet'},
        'Select a buffer in the map or the table. Enter or a double click on ',
        'its row zooms to it.'));
    return;
  }
  byId('details').replaceChildren(
      ...describeLife(scene, id),
      element(
          'button', {type: 'button', onclick: () => open(id)}, 'Zoom to it'));
}

// Beside the pointer and inside the window. Null hides it.
function showTooltip(content, event) {
  const tooltip = byId('tooltip');
  tooltip.hidden = !content;
  if (!content) return;
  tooltip.replaceChildren(...content);
  const place = (at, length, room) =>
      at + 16 + length < room ? at + 16 : Math.max(at - 16 - length, 0);
  const {clientWidth, clientHeight} = document.documentElement;
  const x = place(event.x, tooltip.offsetWidth, clientWidth);
  const y = place(event.y, tooltip.offsetHeight, clientHeight);
  tooltip.style.transform = `translate(${x}px, ${y}px)`;
}
