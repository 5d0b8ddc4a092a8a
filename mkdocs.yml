site_name: keras-ctk
site_description: Scale-invariant sharpness and Bayesian predictions for Keras models
use_directory_urls: false
exclude_docs: |
  *.py
  *.txt
hooks: [docs/hooks.py]
watch: [README.md, examples, keras_ctk]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - admonition
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:FenceDoctests"]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - choosing.md
      - changelog.md
  - Add error bars:
      - tutorials/error_bars.md
      - tutorials/calibrate.md
      - tutorials/forecast.md
      - predictions.md
      - noise.md
      - tuning.md
  - Decide with a guarantee:
      - tutorials/automate.md
      - tutorials/certify.md
      - guarantees.md
  - Watch for drift and choose labels:
      - tutorials/drift.md
      - monitoring.md
      - tutorials/labelling.md
      - unfamiliar.md
  - Train a better model:
      - tutorials/watch_sharpness.md
      - tutorials/why_scale_matters.md
      - tutorials/second_task.md
      - ensembles.md
      - sharpness.md
      - continual.md
  - Run and serve it:
      - tutorials/on_a_phone.md
      - tutorials/pretrained_backbone.md
      - tutorials/text_classifier.md
      - pretrained.md
      - serving.md
      - saving.md
      - supported.md
      - devices.md
      - troubleshooting.md
  - Look up:
      - benchmarks.md
      - reference.md
      - method.md
      - algorithms.md
      - formats.md
      - architecture.md
