// What stands around the plots: the title, figures, verdicts and theme.

function showHeading(data) {
  document.title = `${data.title} \u00b7 memplan`;
  byId('title').textContent = data.title;
  byId('messages')
      .replaceChildren(...data.messages.map(
          ({text, bad}) => element('li', {className: bad ? 'bad' : ''}, text)));
  byId('needs').hidden = data.needs.length === 0;
  byId('needs').replaceChildren(...data.needs.map(
      ({label, about, cells}) => element(
          'tr', {}, element('th', {scope: 'row'}, label),
          ...cells.map((cell) => element(label ? 'td' : 'th', {}, cell)),
          element('td', {className: 'quiet'}, about))));
  const missing = data.not_counted;
  byId('footer').textContent = data.build +
      `${missing && `Not counted: ${missing}. `}Planned by ${data.producer}.`;
}

// `measured` is null unless this rank was run.
function showFigures(program, measured) {
  const figure = (label, bytes) => element(
      'div', {title: `${formatExact(bytes)} bytes`}, element('dt', {}, label),
      element('dd', {}, formatBytes(bytes)));
  const unlessZero = (label, bytes) => bytes !== 0 && figure(label, bytes);
  const figures = [
    figure(program.optimal ? 'Arena (optimal)' : 'Arena', program.arena_bytes),
    figure('Lower bound', program.lower_bound_bytes),
    measured && figure('Measured peak', measured.live_bytes),
    measured && figure('Measured extent', measured.bytes),
    figure('As given', program.as_given_bytes),
    unlessZero('Weights', program.weight_bytes),
    unlessZero('State', program.state_bytes),
    unlessZero('Caches, in the state', program.cache_bytes),
    unlessZero('External inputs', program.external_bytes),
    figure('Total', program.total_bytes),
    unlessZero('Parameters', program.parameter_bytes),
    unlessZero('Gradients', program.gradient_bytes),
    unlessZero('Optimizer', program.optimizer_bytes),
    unlessZero('Sent in a call', program.sent_bytes),
  ];
  byId('figures').replaceChildren(...figures.filter(Boolean));
}

// Follows the system until the button is pressed.
function followTheme(changed) {
  const system = matchMedia('(prefers-color-scheme: dark)');
  const set = (dark) => {
    document.documentElement.classList.toggle('dark', dark);
    changed();
  };
  system.onchange = () => set(system.matches);
  byId('theme').onclick = () => {
    system.onchange = null;
    set(!document.documentElement.classList.contains('dark'));
  };
  set(system.matches);
}
