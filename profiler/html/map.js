// The map: a rectangle for each life, by time and offset.
//
// The rectangles are written straight into an image. Lives do not overlap, so
// a frame costs one visit to each life and each pixel, with no canvas call for
// a rectangle.

const kMaxLabels = 300;

// "#rrggbb" as an opaque pixel, in the machine's byte order.
function pixelOf(colour) {
  const channel = (at) => parseInt(colour.slice(at, at + 2), 16);
  return new Uint32Array(
      Uint8Array.of(...[1, 3, 5].map(channel), 255).buffer)[0];
}

class MapPlot extends Plot {
  draw(state) {
    const {scene, time, offset, found} = state;
    this.begin();
    if (this.image?.width !== this.width || this.image.height !== this.height) {
      this.image = new ImageData(this.width, this.height);
      this.pixels = new Uint32Array(this.image.data.buffer);
    }
    this.drawAxes(scene, time, offset);
    this.pixels.fill(pixelOf(this.colour('panel')));
    const paletteOf = (name) => Uint32Array.from(
        {length: kFills}, (_, fill) => pixelOf(this.colour(name(fill))));
    if (found.length < scene.ids.length) {
      this.paint(state, scene.ids, paletteOf(() => 'faded'));
    }
    const roomy = this.paint(state, found, paletteOf((fill) => `fill-${fill}`));
    this.context.putImageData(this.image, this.left, this.top);
    this.across(this.top + this.height, 'rule');
    this.clipped(() => {
      this.drawLabels(scene, roomy);
      this.drawPools(state);
      this.outline(state, state.hovered, 1);
      this.outline(state, state.selected, 2);
    });
    this.drawMark(time, state.mark);
  }

  // Returns the rectangles that have room for a label.
  paint({scene, time, offset, fills}, ids, palette) {
    const {width, height, pixels, scale} = this;
    const {low, size, lives: {begin, end}} = scene;
    const [perColumn, perByte] = [width / time.span, height / offset.span];
    const [first, top] = [time.low, offset.at(1)];
    const roomy = [];
    for (let index = 0; index < ids.length; ++index) {
      const id = ids[index];
      const left = (begin[id] - first) * perColumn;
      const right = (end[id] - first) * perColumn;
      if (right <= 0 || left >= width || right === left) continue;
      const lower = (top - low[id]) * perByte;
      const upper = lower - size[id] * perByte;
      if (lower <= 0 || upper >= height || size[id] === 0) continue;
      const x0 = Math.max(left, 0) | 0;
      const y0 = Math.max(upper, 0) | 0;
      let x1 = Math.max(Math.min(right, width) | 0, x0 + 1);
      let y1 = Math.max(Math.min(lower, height) | 0, y0 + 1);
      // A gap parts neighbours that are large enough to spare it.
      if (x1 - x0 > 3) --x1;
      if (y1 - y0 > 3) --y1;
      const pixel = palette[fills[id]];
      for (let row = y0 * width; row < y1 * width; row += width) {
        for (let x = x0; x < x1; ++x) pixels[row + x] = pixel;
      }
      if (x1 - x0 > 36 * scale && y1 - y0 > 13 * scale &&
          roomy.length < kMaxLabels) {
        roomy.push({id, x0, y0, x1, y1});
      }
    }
    return roomy;
  }

  drawLabels(scene, roomy) {
    for (const {id, x0, y0, x1, y1} of roomy) {
      const room = x1 - x0 - 6 * this.scale;
      const whole = scene.text('name', id);
      let label = whole.slice(0, 200);
      for (let kept = label.length; kept > 0;) {
        const width = this.context.measureText(label).width;
        if (width <= room) break;
        kept = Math.min(kept - 1, Math.floor(kept * room / width));
        label = `${whole.slice(0, kept)}\u2026`;
      }
      this.write(
          label, this.left + (x0 + x1) / 2, this.top + (y0 + y1) / 2, 'center',
          'label');
    }
  }

  drawPools({scene, offset}) {
    if (scene.pools.length < 2) return;
    let free = Infinity;
    for (const {name, base} of scene.pools) {
      const y = this.y(offset, base);
      this.across(y, 'text');
      if (y > free) continue;
      this.write(
          name, this.left + this.width - 4 * this.scale, y - 8 * this.scale,
          'right', 'text');
      free = y - 14 * this.scale;
    }
  }

  outline({scene, time, offset}, id, width) {
    if (id === null) return;
    // Canvases lose precision far outside their bounds.
    const near = (at) => Math.max(-9, Math.min(at, 2 ** 15));
    const x0 = near(this.x(time, scene.lives.begin[id]));
    const x1 = near(this.x(time, scene.lives.end[id]));
    const y0 = near(this.y(offset, scene.low[id] + scene.size[id]));
    const y1 = near(this.y(offset, scene.low[id]));
    this.context.strokeStyle = this.colour('text');
    this.context.lineWidth = width * this.scale;
    this.context.strokeRect(x0 - 1, y0 - 1, x1 - x0 + 1, y1 - y0 + 1);
  }

  // The life under a point, or else the nearest within two pixels, or null.
  lifeAt({scene, time, offset}, point) {
    const {low, size, lives: {begin, end}} = scene;
    const [column, byte] = [time.at(point.x), offset.at(point.y)];
    const perColumn = this.width / time.span;
    const perByte = this.height / offset.span;
    let [nearest, least] = [null, 2 * this.scale];
    for (const id of scene.ids) {
      const distance = Math.max(
          (begin[id] - column) * perColumn, (column - end[id]) * perColumn,
          (low[id] - byte) * perByte, (byte - low[id] - size[id]) * perByte);
      if (distance < least) [nearest, least] = [id, distance];
    }
    return nearest;
  }
}
