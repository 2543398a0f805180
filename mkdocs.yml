site_name: warpsmith
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - installing.md
  - gpus.md
  - Models: [models.md, fine_tuning.md, generation.md, engine.md, quantization.md, experts.md, linear_attention.md, exporting.md]
  - Ops: [usage.md, training.md, attention.md, images.md, streaming.md]
  - Your own kernels: [workbench.md, profiling.md, cpp.md]
  - How the kernels work:
      - ladders/elementwise.md
      - ladders/reduction.md
      - ladders/softmax.md
      - ladders/transpose.md
      - ladders/matmul.md
      - ladders/convolution.md
      - ladders/attention.md
      - ladders/experts.md
      - ladders/linear_attention.md
  - Reference: [api.md, performance.md, changelog.md, developing.md]
