site_name: rollstore
site_description: Collect, store and sample data for reinforcement learning and robot learning.
strict: true
use_directory_urls: false  # So that site/index.html opens without a server.
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [python, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  icon:
    logo: material/database
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_section_style: list
            docstring_style: google
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Guides:
      - Off-policy RL: guides/off-policy.md
      - On-policy RL: guides/on-policy.md
      - Offline RL: guides/offline.md
      - Imitation learning: guides/imitation.md
      - Atari: guides/atari.md
      - Tensor envs: guides/tensor-envs.md
      - Several agents: guides/multi-agent.md
      - Resuming: guides/resuming.md
      - Editing and sharing: guides/editing-and-sharing.md
      - Clusters: guides/clusters.md
      - Coming from another library: guides/migrating.md
      - Examples: repository/examples/README.md
  - Reference:
      - Collecting: reference/collecting.md
      - Policies: reference/policies.md
      - Datasets: reference/datasets.md
      - Replay buffers: reference/buffers.md
      - Sampling: reference/sampling.md
      - Training: reference/training.md
      - Convert and export: reference/formats.md
      - Errors: reference/errors.md
      - Compatibility: reference/compat.md
      - Command line: command-line.md
  - More:
      - Troubleshooting: troubleshooting.md
      - Other libraries' formats: formats.md
      - The file format: format.md
      - Design: design.md
      - Benchmarks: benchmarks.md
      - Platforms: platforms.md
      - Changelog: repository/CHANGELOG.md
