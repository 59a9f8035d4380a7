// A canvas with a time axis and a bytes axis. All lengths are device pixels.

class Plot {
  constructor(box) {
    this.box = box;
    this.canvas = box.querySelector('canvas');
    this.context = this.canvas.getContext('2d');
  }

  // Clears the canvas, at the size and in the theme that it now has.
  begin() {
    const {box, canvas, context} = this;
    const scale = this.scale = window.devicePixelRatio;
    const pixels = (length) => Math.round(length * scale);
    const [width, height] = [pixels(box.clientWidth), pixels(box.clientHeight)];
    if (canvas.width !== width || canvas.height !== height) {
      Object.assign(canvas, {width, height});
    }
    this.left = pixels(70);
    this.top = pixels(8);
    this.width = Math.max(width - this.left - pixels(4), 1);
    this.height = Math.max(height - this.top - pixels(20), 1);
    this.style = getComputedStyle(box);
    context.clearRect(0, 0, width, height);
    context.font = `${11 * scale}px system-ui, sans-serif`;
    context.textBaseline = 'middle';
  }

  colour(name) {
    return this.style.getPropertyValue(`--${name}`).trim();
  }

  x(time, column) {
    return this.left + time.shareOf(column) * this.width;
  }

  y(bytes, value) {
    return this.top + (1 - bytes.shareOf(value)) * this.height;
  }

  pointOf(event) {
    const bounds = this.box.getBoundingClientRect();
    const x = ((event.x - bounds.x) * this.scale - this.left) / this.width;
    const y = 1 - ((event.y - bounds.y) * this.scale - this.top) / this.height;
    return {x, y, inside: x >= 0 && x < 1 && y >= 0 && y < 1};
  }

  write(text, x, y, align, colour) {
    this.context.textAlign = align;
    this.context.fillStyle = this.colour(colour);
    this.context.fillText(text, x, y);
  }

  line(x0, y0, x1, y1, colour, width = 1, dashes = []) {
    const {context, scale} = this;
    context.strokeStyle = this.colour(colour);
    context.lineWidth = Math.round(width * scale);
    context.setLineDash(dashes.map((length) => length * scale));
    const snap = (at) => Math.round(at) + context.lineWidth % 2 / 2;
    context.beginPath();
    context.moveTo(snap(x0), snap(y0));
    context.lineTo(snap(x1), snap(y1));
    context.stroke();
    context.setLineDash([]);
  }

  across(y, ...style) {
    this.line(this.left, y, this.left + this.width, y, ...style);
  }

  clipped(draw) {
    this.context.save();
    this.context.beginPath();
    this.context.rect(this.left, this.top, this.width, this.height);
    this.context.clip();
    draw();
    this.context.restore();
  }

  drawMark(time, column) {
    const x = this.x(time, column + 0.5);
    if (x < this.left || x > this.left + this.width) return;
    this.line(x, this.top, x, this.top + this.height, 'bad', 1, [4, 3]);
  }

  drawAxes(scene, time, bytes) {
    const {scale} = this;
    const least = bytes.span * 26 * scale / this.height;
    const stride = 2 ** Math.max(0, Math.ceil(Math.log2(least)));
    for (const value of multiples(bytes, stride)) {
      const y = this.y(bytes, value);
      this.across(y, 'rule');
      this.write(
          tickBytes(value, stride, bytes), this.left - 6 * scale, y, 'right',
          'quiet');
    }
    const widest = Math.max(...[0, scene.columns].map(
        (column) => this.context.measureText(scene.time(column)).width));
    const columns = time.span * (widest + 44 * scale) / this.width;
    const decade = 10 ** Math.max(0, Math.floor(Math.log10(columns)));
    const every =
        decade * [1, 2, 5, 10].find((each) => each * decade >= columns);
    const bottom = this.top + this.height;
    const y = bottom + 12 * scale;
    this.write(scene.unit, this.left - 14 * scale, y, 'right', 'quiet');
    for (const column of multiples(time, every)) {
      const x = this.x(time, column);
      if (x + widest + 3 * scale > this.canvas.width) break;
      this.line(x, bottom, x, y + 4 * scale, 'rule');
      this.write(scene.time(column), x + 3 * scale, y, 'left', 'quiet');
    }
  }
}

function multiples(axis, stride) {
  const first = Math.ceil(axis.low / stride);
  const length = Math.floor(axis.at(1) / stride) - first + 1;
  return Array.from({length}, (_, index) => (first + index) * stride);
}

// Where ticks are too close for their labels to differ, those after the first
// give their distance from it.
function tickBytes(value, stride, axis) {
  const first = Math.ceil(axis.low / stride) * stride;
  const close = stride < axis.at(1) / 100;
  return close && value > first ? `+${formatShort(value - first)}` :
                                  formatShort(value);
}
