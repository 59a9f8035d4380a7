// The part of a scene that is in view, and the gestures and keys that move it.

// A window [low, low + span) on [0, extent).
class Axis {
  constructor(extent, smallest) {
    this.extent = extent;
    // Any closer, and doubles could not tell neighbouring pixels apart.
    this.smallest = Math.min(extent, Math.max(smallest, extent / 2 ** 40));
    this.reset();
  }

  reset() {
    this.show(0, this.extent);
  }

  show(low, span) {
    this.span = this.limit(span);
    this.low = Math.max(0, Math.min(low, this.extent - this.span));
  }

  limit(span) {
    return Math.max(this.smallest, Math.min(span, this.extent));
  }

  // Shares run from 0 at the window's low edge to 1 at its high edge.
  at(share) {
    return this.low + share * this.span;
  }

  shareOf(value) {
    return (value - this.low) / this.span;
  }

  pan(share) {
    this.show(this.at(share), this.span);
  }

  // What is at `share` stays there.
  zoom(factor, share = 0.5) {
    const span = this.limit(this.span / factor);
    this.show(this.at(share) - share * span, span);
  }

  // Keeps `value` in place if it is in view, and otherwise the middle.
  zoomNear(factor, value) {
    const share = this.shareOf(value);
    this.zoom(factor, share >= 0 && share <= 1 ? share : 0.5);
  }

  frame(low, high) {
    const span = this.limit(3 * (high - low));
    this.show((low + high - span) / 2, span);
  }
}

// Calls `on`: zoom(axis, factor, share), pan(axis, share), hover(point, event),
// click(point) and key(key), which says whether it knew the key. An axis is
// 'time' or 'offset'; a point is in shares of the plot, or null on leaving it.
function listenToPlot(plot, hasOffsets, on) {
  const {box} = plot;
  let drag = null;
  box.addEventListener('wheel', (event) => {
    event.preventDefault();
    const point = plot.pointOf(event);
    const scale = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const [dx, dy] = [event.deltaX * scale, event.deltaY * scale];
    if (event.shiftKey && hasOffsets) {
      // Browsers turn a shifted wheel sideways.
      on.zoom('offset', 2 ** (-(dy || dx) / 240), point.y);
    } else if (Math.abs(dx) > Math.abs(dy)) {
      on.pan('time', dx / box.clientWidth);
    } else {
      on.zoom('time', 2 ** (-dy / 240), point.x);
    }
    on.hover(null);
  }, {passive: false});
  box.addEventListener('pointerdown', (event) => {
    if (event.button !== 0) return;
    box.setPointerCapture(event.pointerId);
    drag = {start: event, last: plot.pointOf(event), moved: false};
  });
  box.addEventListener('pointermove', (event) => {
    const point = plot.pointOf(event);
    if (!drag) return on.hover(point.inside ? point : null, event);
    drag.moved ||=
        Math.hypot(event.x - drag.start.x, event.y - drag.start.y) > 4;
    if (!drag.moved) return;
    on.hover(null);
    on.pan('time', drag.last.x - point.x);
    if (hasOffsets) on.pan('offset', drag.last.y - point.y);
    drag.last = point;
  });
  box.addEventListener('pointerup', () => {
    if (drag && !drag.moved && drag.last.inside) on.click(drag.last);
    drag = null;
  });
  box.addEventListener('pointercancel', () => drag = null);
  box.addEventListener('pointerleave', () => on.hover(null));
  box.addEventListener('keydown', (event) => {
    if (event.metaKey || event.ctrlKey !== event.altKey) return;
    if (on.key(event.key)) event.preventDefault();
  });
}
