// Numbers as text, and text as elements. Every name from a model reaches the
// document through element() or textContent, so none is parsed as markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const kDigits = new Intl.NumberFormat('en-US');

// The data holds an integer beyond 2^53 as a string, which this keeps exact.
const formatExact = (integer) => kDigits.format(BigInt(integer));

// As the terminal's reports have it: "1.57 GiB".
function formatBytes(bytes) {
  let value = Number(bytes);
  if (value < 1024) return `${value} B`;
  let unit = -1;
  for (; value >= 1024; value /= 1024) ++unit;
  return `${value.toFixed(value < 100 ? 2 : 1)} ${'KMGTPE'[unit]}iB`;
}

// "1.5 GiB", for round numbers.
const formatShort = (bytes) =>
    formatBytes(bytes).replace(/\.0+ |(?<=\.\d)0 /, ' ');

function formatBoth(bytes) {
  if (Number(bytes) < 1024) return formatBytes(bytes);
  return `${formatBytes(bytes)} (${formatExact(bytes)} bytes)`;
}

// The children of an element that wraps a dotted path at its dots.
function breakable(path) {
  const parts = path.split(/(?<=[./])/);
  // Each part becomes an argument, and a call takes only so many.
  if (parts.length > 64) return [path];
  return parts.flatMap((part) => [part, element('wbr', {})]);
}

const compare = (a, b) => a < b ? -1 : a > b ? 1 : 0;

// Fills a <select>, and hides it when there is nothing to choose.
function offer(select, labels, chosen) {
  select.replaceChildren(...labels.map((label) => new Option(label)));
  select.selectedIndex = chosen;
  select.parentElement.hidden = labels.length < 2;
}

function legendItem(label, style) {
  const sample = element('i', {});
  Object.assign(sample.style, style);
  return element('li', {}, sample, label);
}
