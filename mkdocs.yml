site_name: keelrl
site_description: Reinforcement learning for PyTorch that loads wherever torch does.
use_directory_urls: false # so that the built site also opens from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Contents: index.md
  - tutorial.md
  - experiments.md
  - Guides:
      - custom-environment.md
      - custom-network.md
      - custom-loss.md
      - custom-algorithm.md
      - memory.md
      - masks.md
      - nested-actions.md
      - agents.md
      - goals.md
      - curricula.md
      - hyperparameters.md
      - exploration.md
      - outliers.md
      - training.md
      - tracking.md
      - seeds-and-sweeps.md
      - comparing.md
      - fine-tuning.md
      - offline.md
      - simulators.md
      - workers.md
      - learners.md
      - atari-and-mujoco.md
      - export.md
      - libtorch.md
      - doctor.md
      - migrating.md
      - stable-baselines3.md
  - Reference:
      - algorithms.md
      - environments.md
      - simulator-adapters.md
      - replay.md
      - capture.md
      - platforms.md
      - benchmarks.md
      - architecture.md
  - API:
      - Main functions: api/keelrl.md
      - Training: api/training.md
      - Experiments: api/experiments.md
      - Algorithms: api/algorithms.md
      - Networks: api/nn.md
      - Environments and specs: api/envs.md
      - Replay and datasets: api/data.md
      - Export and tools: api/tools.md
      - Utilities and errors: api/utilities.md

hooks: [docs/source_pages.py]
not_in_nav: /source/
exclude_docs: |
  /source_pages.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public # a module's `__all__`
            members_order: __all__
            inherited_members: true
            show_root_heading: true
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            show_source: false
            docstring_options: { warn_missing_types: false }
