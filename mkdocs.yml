site_name: onnxtrain
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Getting started: index.md
  - The defaults: defaults.md
  - scikit-learn models: scikit-learn.md
  - Exporting: exporting.md
  - Fine-tuning ONNX files: fine-tuning.md
  - Optimized, quantized and large files: deployed.md
  - Language models: language-models.md
  - What is trained and predicted: guarantees.md
  - Losses, penalties and rates: learning.md
  - Training jobs: jobs.md
  - Checkpoints and pickles: saving.md
  - The command line: command-line.md
  - Gradients: gradients.md
  - Utilities: utilities.md
  - Devices: devices.md
  - Large data: large-data.md
  - Sparse matrices and embeddings: sparse.md
  - Other languages: other-languages.md
  - Operators: operators.md
  - Performance: performance.md
  - Limits: limits.md
  - Architecture: architecture.md
  - Migrating: migrating.md
  - API reference: reference.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
