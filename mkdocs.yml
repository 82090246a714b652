site_name: rpgrad
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Using it:
      - simulators.md
      - spaces.md
      - discount.md
      - evaluating.md
      - rules.md
      - checking.md
      - policies.md
      - runs.md
      - export.md
      - workers.md
      - sweeps.md
      - gpu.md
      - from-sb3.md
  - Problems and files:
      - builtin-problems.md
      - tables.md
      - run-format.md
  - How it works:
      - estimators.md
      - statistics.md
      - learner.md
      - reproduction.md
      - figures/results.md
      - benchmarks.md
      - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
