// What the bytes that are live at one moment belong to.

const kMaxShares = 6;

// Calls choose({field, key}) when a group is clicked.
function showBreakdown(scene, mark, choose) {
  const total = scene.levels[mark];
  const atPeak = mark === scene.peak;
  byId('moment').textContent = `${atPeak ? 'Peak' : 'Live'}: ${
      formatBytes(total)} at ${scene.unit} ${scene.time(mark)}`;
  byId('to-peak').hidden = atPeak;
  byId('moment-step').textContent = scene.describeStep(mark).join(' \u00b7 ');

  const live =
      scene.ids.filter((id) => scene.isLive(id, mark) && scene.size[id] > 0);
  const share = (tag, properties, label, bytes) => {
    const percent = 100 * bytes / total;
    const row = element(
        tag, {className: 'share', ...properties},
        element('span', {title: label}, ...breakable(label)),
        element('span', {}, formatBytes(bytes)),
        element('span', {}, percent < 1 ? '<1%' : `${percent.toFixed(0)}%`));
    row.style.setProperty('--share', `${percent}%`);
    return row;
  };
  const list = (title, field) => {
    const groups =
        groupLives(live, (id) => scene.text(field, id), (id) => scene.size[id]);
    if (!groups.some(({key}) => key)) return [];
    // A row that said "1 more" might as well name it.
    const most = kMaxShares + (groups.length === kMaxShares + 1);
    const rows = groups.slice(0, most).map(({key, weight, first}) => {
      const onclick = () => choose({field, key});
      const row =
          share('button', {type: 'button', onclick}, key || '(none)', weight);
      const code = field === 'source' && scene.text('code', first);
      if (code) row.append(element('code', {title: code}, code));
      return row;
    });
    const rest = groups.slice(most);
    if (rest.length > 0) {
      rows.push(share(
          'div', {}, `${formatExact(rest.length)} more`,
          rest.reduce((sum, {weight}) => sum + weight, 0)));
    }
    return [element('h3', {}, title), ...rows];
  };
  const lists = [
    ...scene.varies('module') ? list('By module', 'module') : [],
    ...list('By source line', 'source'),
  ];
  if (lists.length === 0) {
    lists.push(...list('By operator', 'op'), ...list('By size', 'size'));
  }
  lists.push(...list('By buffer', 'name'));
  byId('groups').replaceChildren(...lists);
}
