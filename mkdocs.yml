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
  - pymdownx.snippets:
      base_path: [!relative $config_dir]
      check_paths: true
      dedent_subsections: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:FenceDoctests"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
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
  - Home: index.md
  - Tutorials:
      - tutorials/watch_sharpness.md
      - tutorials/error_bars.md
      - tutorials/calibrate.md
      - tutorials/certify.md
      - tutorials/why_scale_matters.md
      - tutorials/pretrained_backbone.md
      - tutorials/second_task.md
      - tutorials/automate.md
      - tutorials/forecast.md
  - Guide:
      - choosing.md
      - sharpness.md
      - predictions.md
      - noise.md
      - tuning.md
      - guarantees.md
      - metrics.md
      - bounds.md
      - saving.md
      - continual.md
      - measures.md
      - kernels.md
      - fisher.md
      - supported.md
      - devices.md
      - laplace-torch.md
      - troubleshooting.md
  - Background:
      - maths.md
      - method.md
      - benchmarks.md
      - speed.md
  - Reference:
      - conventions.md
      - reference.md
      - architecture.md
