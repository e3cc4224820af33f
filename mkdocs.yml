site_name: pir
site_description: A compiler for NumPy functions with real control flow
strict: true
use_directory_urls: false # so that the pages also open from a folder; search needs a server
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/**

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the pages load nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight: { default_lang: python, pygments_lang_class: true } # a docstring's example names no language
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-,:;!?=()\[\]"`/]+|\.(?!\d)' # so that "(AOT)" and "pir.vmap" are found by their words
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]

nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - Coming from Numba: from-numba.md
      - Coming from JAX: from-jax.md
      - Examples: examples.md
  - Guides:
      - Compiling functions: jit.md
      - Printing, errors and random numbers: effects.md
      - Derivatives and training: training.md
      - Fitting a simulation to data: fitting.md
      - Batching and parallel loops: batching.md
      - Programs and executables: python.md
      - Memory: memory.md
      - Language models: language-models.md
      - GGUF and safetensors: weights.md
      - ONNX models: importing.md
      - PyTorch models: pytorch.md
      - Paddle models: paddle.md
      - Quantised models: quantised.md
      - Compiled files: compiled-files.md
      - A library for C: c-library.md
      - CUDA: cuda.md
      - The builder: builder.md
  - Reference:
      - Python API: api.md
      - Command line: cli.md
      - NumPy and SciPy: numpy.md
      - Ops of imported models: supported-ops.md
      - The IR: ir.md
      - What is public: public.md
      - Platforms: platforms.md
      - Performance: performance.md
      - Glossary: glossary.md
      - Changelog: changelog.md
  - For maintainers:
      - Contributing: contributing.md
      - Architecture: architecture.md
      - Code generation: code-generation.md
      - The native ABI: abi.md
      - Passes and new ops: extending.md
