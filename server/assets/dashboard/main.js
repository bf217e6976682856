// The browser starts here. Components that have state are classes, because Preact's hooks import a
// bare name. That would take an import map, which the Content-Security-Policy does not allow.

import { App } from './app.js';
import { keepPlace } from './keep-place.js';
import { ignoreRepeatedClicks } from './repeated-clicks.js';
import { h, options, render } from './vendor/preact.module.js';

// Every change of state is drawn through this hook, whichever component it belongs to.
options.debounceRendering = (draw) => queueMicrotask(() => keepPlace(draw));
ignoreRepeatedClicks();
render(h(App, null), document.body);
