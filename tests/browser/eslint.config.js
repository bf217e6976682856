// Run from the repository's root, since ESLint reads nothing above its working folder.

import js from '@eslint/js';
import globals from 'globals';

const MARKUP_SINKS = ['innerHTML', 'outerHTML', 'insertAdjacentHTML', 'setHTMLUnsafe', 'srcdoc', 'dangerouslySetInnerHTML'];
const message = 'What users wrote must stay text.';

export default [
  { ignores: ['server/assets/dashboard/vendor/'] },
  js.configs.recommended,
  { rules: { eqeqeq: 'error', 'no-var': 'error', 'prefer-const': 'error', 'no-eval': 'error' } },
  {
    files: ['server/assets/dashboard/**/*.js'],
    languageOptions: { globals: globals.browser },
    rules: {
      'no-console': 'error',
      'no-restricted-properties': ['error', ...MARKUP_SINKS.map((property) => ({ property, message }))],
      // Preact sets an element's properties from its props, so a prop is a sink too.
      'no-restricted-syntax': [
        'error',
        ...MARKUP_SINKS.map((name) => ({ selector: `Property:matches([key.name="${name}"], [key.value="${name}"])`, message })),
      ],
    },
  },
  // Tests hold functions that run in the page.
  { files: ['tests/browser/*.js'], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
