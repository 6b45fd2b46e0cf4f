site_name: lrplan
site_description: Give every layer the learning rate that you intended, at every update.
strict: true
use_directory_urls: false # so that the site can be read from a folder
theme: { name: readthedocs, highlightjs: false }
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  /pictures/*.py
  __pycache__/
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # `lrplan.cosine` and the like are classes under another name
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            heading_level: 3
            filters: ["!^_", "!^model_"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
markdown_extensions: [tables, pymdownx.superfences]
nav:
  - index.md
  - Guides:
      - coming-from.md
      - fine-tuning.md
      - muon.md
      - scaling.md
      - changing.md
      - finding-rates.md
      - monitoring.md
  - Frameworks:
      - pytorch.md
      - optimizers.md
      - trainers.md
      - jax.md
      - keras-and-paddle.md
  - Reference:
      - plans.md
      - schedules.md
      - resuming.md
      - command.md
      - faq.md
      - api.md
      - speed.md
      - checkpoint-format.md
      - architecture.md
