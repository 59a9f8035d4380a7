// One timeline of the data, in all pools or one, as the views need it.
//
// A *life* is a rectangle of the map: a buffer, or in a list with gaps one
// stretch of it. Time is counted in *columns*, which index `times`. Typed
// arrays of doubles serve drawing; figures that are printed stay exact.

const kSizeClasses = Array.from(
    {length: 31},
    (_, i) => `${formatShort(i && 4 ** i)} to ${formatShort(4 ** (i + 1))}`);

class Scene {
  // `pool` is null for all of them, stacked from the first upwards.
  constructor(strings, program, timeline, pool) {
    this.strings = strings;
    this.lives = timeline.lives;
    this.times = timeline.times;
    this.steps = timeline.steps;
    this.unit = this.steps ? 'step' : 'time';
    this.columns = Math.max(this.times.length - 1, 1);
    this.allPools = program.pools;

    this.pools = [];
    this.arena = 0n;
    const bases = program.pools.map(({name, bytes}, index) => {
      if (pool !== null && pool !== index) return null;
      const base = Number(this.arena);
      this.pools.push({name, base});
      this.arena += BigInt(bytes);
      return base;
    });
    const {lives} = this;
    this.ids = Uint32Array.from(lives.pool.keys())
                   .filter((id) => bases[lives.pool[id]] !== null);
    this.size = Float64Array.from(lives.size, Number);
    this.low = Float64Array.from(
        lives.offset, (offset, id) => bases[lives.pool[id]] + Number(offset));
    // An invalid plan's buffers may lie beyond its arena.
    this.height = this.ids.reduce(
        (top, id) => Math.max(top, this.low[id] + this.size[id]),
        Math.max(Number(this.arena), 1));
    this.sumLevels();
  }

  sumLevels() {
    const {begin, end, size} = this.lives;
    const live = new BigInt64Array(this.columns + 1);
    for (const id of this.ids) {
      live[begin[id]] += BigInt(size[id]);
      live[end[id]] -= BigInt(size[id]);
    }
    this.peak = 0;
    for (let column = 1; column < live.length; ++column) {
      live[column] += live[column - 1];
      if (live[column] > live[this.peak]) this.peak = column;
    }
    this.liveBytes = live;
    this.levels = Float64Array.from(live, Number);
  }

  isLive(id, column) {
    return this.lives.begin[id] <= column && column < this.lives.end[id];
  }

  // A life's entry in one of the columns of strings; '' if there is none.
  // That of 'size' is its class of sizes.
  text(field, id) {
    if (field === 'size')
      return kSizeClasses[Math.log2(this.size[id] || 1) >> 1];
    return this.strings[this.lives[field]?.[id] ?? 0];
  }

  has(field) {
    return field in this.lives;
  }

  // False also where every life that has one has the same, as the "main" that
  // is a .tflite file's only module.
  varies(field) {
    const column = this.lives[field] ?? [];
    const first = column.find(Boolean);
    return column.some((text) => text && text !== first);
  }

  time(column) {
    return formatExact(this.times[column] ?? 0);
  }

  // The first and the last time, both included.
  during(begin, end) {
    const last = BigInt(this.times[end] ?? 1) - 1n;
    return `${this.time(begin)} to ${formatExact(last)}`;
  }

  // The operator, module and source line that are known of a step.
  describeStep(column) {
    if (!this.steps) return [];
    return ['op', 'module', 'source']
        .map((field) => this.strings[this.steps[field]?.[column] ?? 0])
        .filter(Boolean);
  }

  // The lives that have each word of the query in one of their texts.
  search(query) {
    const fields = ['name', 'op', 'module', 'source', 'code', 'role', 'tensor']
                       .map((field) => this.lives[field])
                       .filter(Boolean);
    let found = this.ids;
    for (const word of query.toLowerCase().split(/\s+/).filter(Boolean)) {
      this.lowered ??= this.strings.map((text) => text.toLowerCase());
      const hits = this.lowered.map((text) => text.includes(word));
      found = found.filter((id) => fields.some((field) => hits[field[id]]));
    }
    return found;
  }
}

// Adds up weigh(id) by keyOf(id), and returns the groups, the heaviest first.
function groupLives(ids, keyOf, weigh) {
  const groups = new Map();
  for (const id of ids) {
    const key = keyOf(id);
    const group = groups.get(key);
    if (group) {
      group.weight += weigh(id);
    } else {
      groups.set(key, {key, weight: weigh(id), first: id});
    }
  }
  return [...groups.values()].sort((a, b) => b.weight - a.weight);
}
