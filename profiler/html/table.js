// The sortable table. Only the rows in view exist as elements.

const kRowHeight = 26;
const kCollator = new Intl.Collator('en', {numeric: true});

// Each is {title, width, cell(id)}, with key(id) if it holds numbers and isPath
// if it holds paths.
function tableColumns(scene) {
  const {lives} = scene;
  const text = (title, field, width, isPath) => scene.has(field) &&
      {title, width, isPath, cell: (id) => scene.text(field, id)};
  const number = (title, width, key, cell) => ({title, width, key, cell});
  const exact = (value) => typeof value === 'string' ? BigInt(value) : value;
  const last = (id) => BigInt(scene.times[lives.end[id]]) - 1n;
  return [
    {title: 'Buffer', width: 130, cell: (id) => scene.text('name', id)},
    number(
        'Size', 85, (id) => exact(lives.size[id]),
        (id) => formatBytes(lives.size[id])),
    scene.pools.length > 1 && {
      title: 'Pool',
      width: 70,
      cell: (id) => scene.allPools[lives.pool[id]].name
    },
    number(
        'Offset', 115, (id) => exact(lives.offset[id]),
        (id) => formatExact(lives.offset[id])),
    number(
        'First', 62, (id) => lives.begin[id],
        (id) => scene.time(lives.begin[id])),
    number('Last', 62, (id) => lives.end[id], (id) => formatExact(last(id))),
    text('Operator', 'op', 125),
    text('Module', 'module', 185, true),
    text('Source', 'source', 170, true),
  ].filter(Boolean);
}

class Table {
  // Calls select(id) as the selection moves, and open(id) on Enter or a double
  // click.
  constructor(select, open) {
    this.box = byId('table');
    this.rows = byId('rows');
    this.box.addEventListener('scroll', () => this.draw());
    this.box.addEventListener('keydown', (event) => {
      if (event.target !== this.box || this.ids.length === 0) return;
      if (event.key === 'Enter' && this.selected !== null) open(this.selected);
      const page = this.pageRows() - 1;
      const move = {
        ArrowDown: 1,
        ArrowUp: -1,
        PageDown: page,
        PageUp: -page,
        End: Infinity,
        Home: -Infinity
      }[event.key];
      if (!move) return;
      event.preventDefault();
      const index = this.ids.indexOf(this.selected) + move;
      select(this.ids[Math.max(0, Math.min(index, this.ids.length - 1))]);
    });
    this.rows.addEventListener('click', (event) => {
      const y = event.y - this.rows.getBoundingClientRect().y;
      const id = this.ids[Math.floor(y / kRowHeight)];
      if (id === undefined) return;
      select(id);
      if (event.detail === 2) open(id);
    });
  }

  setScene(scene) {
    this.scene = scene;
    this.columns = tableColumns(scene);
    this.selected = null;
    const widths = this.columns.map(({width}) => width);
    const {style} = this.box;
    style.setProperty('--row', `${kRowHeight}px`);
    style.setProperty('--width', `${widths.reduce((a, b) => a + b)}px`);
    style.setProperty(
        '--columns', widths.map((width) => `minmax(0, ${width}fr)`).join(' '));
    byId('head').replaceChildren(...this.columns.map((column) => {
      const onclick = () => {
        this.sort(column, column === this.by ? !this.down : !!column.key);
        this.show(this.found);
      };
      return element(
          'div', {role: 'columnheader', className: column.key ? 'number' : ''},
          element('button', {type: 'button', onclick}, column.title));
    }));
    this.sort(this.columns[1], true);
  }

  // Sorts all lives once, so that a search only has to filter them.
  sort(by, down) {
    Object.assign(this, {by, down});
    const keys = [];
    for (const id of this.scene.ids) keys[id] = (by.key ?? by.cell)(id);
    const order = by.key ? compare : kCollator.compare;
    const sign = down ? -1 : 1;
    this.sorted = Array.from(this.scene.ids)
                      .sort((a, b) => sign * order(keys[a], keys[b]));
    this.columns.forEach((column, index) => {
      const direction = down ? 'descending' : 'ascending';
      byId('head').children[index].ariaSort = column === by ? direction : null;
    });
  }

  show(found) {
    this.found = found;
    const wanted = new Uint8Array(this.scene.size.length);
    for (const id of found) wanted[id] = 1;
    this.ids = this.sorted.filter((id) => wanted[id]);
    this.rows.style.height = `${this.ids.length * kRowHeight}px`;
    this.box.ariaRowCount = this.ids.length + 1;
    this.box.scrollTop = 0;
    this.draw();
  }

  select(id) {
    this.selected = id;
    const index = this.ids.indexOf(id);
    if (index >= 0) {
      const least = (index + 2) * kRowHeight - this.box.clientHeight;
      this.box.scrollTop =
          Math.min(Math.max(this.box.scrollTop, least), index * kRowHeight);
    }
    this.draw();
  }

  pageRows() {
    return Math.ceil(this.box.clientHeight / kRowHeight);
  }

  draw() {
    const first = Math.max(Math.floor(this.box.scrollTop / kRowHeight) - 4, 0);
    const ids = this.ids.slice(first, first + this.pageRows() + 8);
    this.box.removeAttribute('aria-activedescendant');
    this.rows.replaceChildren(...ids.map((id, index) => {
      const cells = this.columns.map(({cell, key, isPath}) => {
        const title = cell(id);
        const className = key ? 'number' : isPath ? 'path' : '';
        return element(
            'div', {role: 'gridcell', className, title},
            element('bdi', {}, title));
      });
      const row = element(
          'div', {
            id: `life-${id}`,
            role: 'row',
            ariaRowIndex: first + index + 2,
            ariaSelected: id === this.selected
          },
          ...cells);
      row.style.top = `${(first + index) * kRowHeight}px`;
      if (id === this.selected) {
        this.box.setAttribute('aria-activedescendant', row.id);
      }
      return row;
    }));
  }
}
